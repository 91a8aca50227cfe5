#include "offload/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace jk::offload {
namespace {

// Repeats a system call that a signal has interrupted.
template <class SystemCall>
auto uninterrupted(SystemCall call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// Only an optimization, so a file system may refuse it.
void bypass_page_cache([[maybe_unused]] int descriptor, [[maybe_unused]] bool bypass) {
#if defined(F_NOCACHE)
  fcntl(descriptor, F_NOCACHE, bypass ? 1 : 0);
#elif defined(O_DIRECT)
  fcntl(descriptor, F_SETFL, bypass ? O_DIRECT : 0);
#endif
}

int open_file(const std::string& path, File::Mode mode) {
  const bool creates = mode == File::Mode::kCreate;
  const int flags = O_RDWR | O_CLOEXEC | (creates ? O_CREAT | O_TRUNC : 0);
  const int descriptor = uninterrupted([&] { return open(path.c_str(), flags, 0666); });
  if (descriptor >= 0 && !creates) bypass_page_cache(descriptor, true);
  return descriptor;
}

// Repeats a read or a write until all bytes are moved, since one system call may move only some.
template <class Move>
void move_all(const char* action, const std::string& path, int descriptor, int64_t bytes,
              Move move) {
  for (int64_t done = 0; done < bytes;) {
    int64_t moved = uninterrupted([&] { return move(done); });
    if (moved < 0 && errno == EINVAL) {
      // Some file systems accept direct I/O on a file, and then refuse its reads or writes.
      bypass_page_cache(descriptor, false);
      moved = uninterrupted([&] { return move(done); });
    }
    if (moved == 0) throw Error(path + " is truncated");
    if (moved < 0) fail(action, path);
    done += moved;
  }
}

}  // namespace

void fail(const std::string& action, const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  throw Error("cannot " + action + " " + path + ": " + cause);
}

File::File(std::string path, Mode mode)
    : path_(std::move(path)), descriptor_(open_file(path_, mode)) {
  if (descriptor_ < 0) fail("open", path_);
}

File::~File() {
  flock(descriptor_, LOCK_UN);  // A child that was forked meanwhile would keep the lock.
  close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail("examine", path_);
  return status.st_size;
}

void File::reserve(int64_t bytes) const {
#ifdef __linux__
  const auto allocate = [&] {
    return (errno = posix_fallocate(descriptor_, 0, bytes)) == 0 ? 0 : -1;
  };
  if (uninterrupted(allocate) == 0) return;
  if (errno != EOPNOTSUPP && errno != EINVAL && errno != ENOSYS) fail("reserve space for", path_);
#endif
  // Where space cannot be set aside, the file only gets its length.
  if (uninterrupted([&] { return ftruncate(descriptor_, bytes); }) != 0)
    fail("reserve space for", path_);
}

void File::lock() const {
  if (uninterrupted([&] { return flock(descriptor_, LOCK_EX); }) != 0) fail("lock", path_);
}

void File::read(void* to, int64_t bytes, int64_t offset) const {
  move_all("read", path_, descriptor_, bytes, [&](int64_t done) {
    return pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
  });
}

void File::write(const void* from, int64_t bytes, int64_t offset) const {
  move_all("write", path_, descriptor_, bytes, [&](int64_t done) {
    return pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
  });
}

}  // namespace jk::offload

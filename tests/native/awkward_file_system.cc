// For LD_PRELOAD: a file system that is interrupted, cannot set space aside, and accepts O_DIRECT
// on a file but refuses its reads and writes.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace {

ssize_t unless_direct(long call, int file, const void* bytes, size_t count, off_t offset) {
  if ((fcntl(file, F_GETFL) & O_DIRECT) == 0) return syscall(call, file, bytes, count, offset);
  errno = EINVAL;
  return -1;
}

}  // namespace

extern "C" int posix_fallocate(int /*file*/, off_t /*offset*/, off_t /*length*/) {
  static int calls = 0;
  fputs("posix_fallocate refused\n", stderr);
  return ++calls % 2 == 1 ? EINTR : EOPNOTSUPP;
}

extern "C" ssize_t pread(int file, void* bytes, size_t count, off_t offset) {
  return unless_direct(SYS_pread64, file, bytes, count, offset);
}

extern "C" ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return unless_direct(SYS_pwrite64, file, bytes, count, offset);
}

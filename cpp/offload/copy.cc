#include "offload/copy.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>

namespace jk::offload {
namespace {

constexpr int64_t kMostThreads = 8;

// Copies the bytes [begin, end) of all the copies laid end to end. The C library's loop uses the
// widest vectors of the machine at hand, and streams long runs past the cache.
void copy_range(const std::vector<Copy>& copies, int64_t begin, int64_t end) {
  for (const Copy& copy : copies) {
    const int64_t first = std::max<int64_t>(begin, 0);
    const int64_t last = std::min(end, copy.bytes);
    if (first < last) std::memcpy(copy.to + first, copy.from + first, last - first);
    begin -= copy.bytes;
    end -= copy.bytes;
  }
}

}  // namespace

void copy_all(const std::vector<Copy>& copies) {
  static const int64_t kThreads =
      std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, kMostThreads);
  int64_t total = 0;
  for (const Copy& copy : copies) total += copy.bytes;
  const int64_t threads = std::clamp<int64_t>(total / kLeastBytesPerThread, 1, kThreads);
  const auto share = [&](int64_t thread) {
    copy_range(copies, total * thread / threads, total * (thread + 1) / threads);
  };
  std::vector<std::future<void>> helpers;
  for (int64_t thread = 1; thread < threads; ++thread)
    helpers.push_back(std::async(std::launch::async, share, thread));
  share(0);
}

}  // namespace jk::offload

// The buffers through which a state is streamed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "offload/layout.h"

namespace jk::offload {

// While the state in one buffer is stepped, the others are read or written, which keeps the disk's
// queue full.
inline constexpr int kBuffers = 6;

// The size of one buffer. Each gets an eighth of the budget, which leaves a quarter for the threads
// and the lists of windows. Buffers of more than 256 blocks are no faster. As `piece_bytes` in
// jaxopt_kernels/_offload/place.py.
inline int64_t buffer_bytes(int64_t budget) {
  return std::clamp<int64_t>(budget / 8 / kBlock, 1, 256) * kBlock;
}

// A back end keeps its pool from step to step, since fresh pages are slow to fault in or to pin.
class Pool {
 public:
  using Memory = std::unique_ptr<char, void (*)(char*)>;
  using Allocate = Memory (*)(int64_t bytes);  // Aligned to a page.

  struct Lease {
    std::unique_lock<std::mutex> lock;
    char* memory;
    int64_t bytes_each;

    [[nodiscard]] char* buffer(int64_t index) const { return memory + index * bytes_each; }
  };

  explicit Pool(Allocate allocate) : allocate_(allocate) {}

  Lease lease(int64_t budget) {
    std::unique_lock lock(mutex_);
    const int64_t bytes_each = buffer_bytes(budget);
    if (!memory_ || bytes_each > bytes_each_) {
      memory_.reset();
      memory_ = allocate_(kBuffers * bytes_each);
      bytes_each_ = bytes_each;
    }
    return {std::move(lock), memory_.get(), bytes_each};
  }

 private:
  Allocate allocate_;
  std::mutex mutex_;
  Memory memory_{nullptr, nullptr};
  int64_t bytes_each_ = 0;
};

// A pool for each shard of a state on a mesh, so that the devices of one process do not wait for
// each other's buffers.
class Pools {
 public:
  explicit Pools(Pool::Allocate allocate) : allocate_(allocate) {}

  Pool& of_shard(uint32_t shard) {
    const std::scoped_lock lock(mutex_);
    return pools_.try_emplace(shard, allocate_).first->second;
  }

 private:
  Pool::Allocate allocate_;
  std::mutex mutex_;
  std::map<uint32_t, Pool> pools_;
};

}  // namespace jk::offload

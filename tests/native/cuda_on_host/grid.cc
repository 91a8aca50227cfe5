// Runs a grid: see cuda_runtime.h.
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <vector>

#include "cpu/flush_subnormals.h"
#include "cuda_runtime.h"

namespace cuda_on_host {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kHalfWarp = 16;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{128} << 10;

std::atomic<int64_t> launches{0};

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

struct Barrier {
  std::vector<Fiber*> waiting;
  unsigned generation = 0;
};

[[noreturn]] void fail(const char* problem) {
  std::fprintf(stderr, "cuda_on_host: %s\n", problem);
  std::abort();
}

// A fiber runs thread after thread until one must wait, so a kernel with no barrier needs just one.
class Block {
 public:
  void run(const std::function<void()>& thread) {
    thread_ = &thread;
    started_ = finished_ = 0;
    size_t used = 0;
    while (finished_ < blockDim.x) {
      if (!ready_.empty()) {
        current_ = ready_.front();
        ready_.pop_front();
      } else if (started_ < blockDim.x) {
        current_ = fresh_fiber(used++);
      } else {
        fail("some threads wait at a barrier or shuffle that the others never reach");
      }
      swapcontext(&scheduler_, &current_->context);
    }
  }

  void sync() { wait(block_barrier_, blockDim.x); }

  // The values that the lanes of this warp offer.
  const uint64_t* share(unsigned mask, uint64_t value) {
    const bool whole = mask == 0xFFFFFFFFU;
    if (!whole && mask != 0xFFFFU << (threadIdx.x & kHalfWarp))
      fail("only operations of a whole warp, or of the thread's own half, are emulated");
    const unsigned members = whole ? kWarp : kHalfWarp;
    Barrier& barrier = lane_barriers_[whole ? 1 : 0][threadIdx.x / members];
    // Two sets of slots, since a lane can be one shuffle ahead of the others.
    uint64_t* slots = offered_[barrier.generation % 2];
    slots[threadIdx.x] = value;
    wait(barrier, members);
    return slots + threadIdx.x / kWarp * kWarp;
  }

 private:
  static void enter();

  Fiber* fresh_fiber(size_t index) {
    Fiber& fiber = index < fibers_.size() ? fibers_[index] : fibers_.emplace_back();
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack.get();
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, enter, 0);
    return &fiber;
  }

  void wait(Barrier& barrier, unsigned members) {
    if (barrier.waiting.size() + 1 == members) {
      ready_.insert(ready_.end(), barrier.waiting.begin(), barrier.waiting.end());
      barrier.waiting.clear();
      ++barrier.generation;
      return;
    }
    const dim3 own = threadIdx;
    barrier.waiting.push_back(current_);
    swapcontext(&current_->context, &scheduler_);
    threadIdx = own;
  }

  const std::function<void()>* thread_ = nullptr;
  unsigned started_ = 0;
  unsigned finished_ = 0;
  ucontext_t scheduler_{};
  Fiber* current_ = nullptr;
  std::deque<Fiber> fibers_;
  std::deque<Fiber*> ready_;
  Barrier block_barrier_;
  Barrier lane_barriers_[2][kMaxThreads / kHalfWarp];
  uint64_t offered_[2][kMaxThreads] = {};
};

thread_local Block block;

void Block::enter() {
  while (block.started_ < blockDim.x) {
    threadIdx = dim3(block.started_++);
    (*block.thread_)();
    ++block.finished_;
  }
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  ++launches;
  const jk::FlushSubnormals flush;  // As nvcc's --ftz.
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  // Backwards, so that a kernel which counts on the order of its blocks fails.
  for (unsigned index = gridDim.x; index-- > 0;) {
    blockIdx = dim3(index);
    block.run(thread);
  }
  return cudaSuccess;
}

void block_barrier() { block.sync(); }

uint64_t exchange(unsigned mask, uint64_t value, unsigned lane) {
  return block.share(mask, value)[lane];
}

bool vote(unsigned mask, bool yes) {
  const uint64_t* votes = block.share(mask, yes ? 1 : 0);
  return std::count(votes, votes + kWarp, 1) > 0;
}

}  // namespace cuda_on_host

extern "C" int64_t launch_count() { return cuda_on_host::launches; }

// Runs a grid: see cuda_runtime.h.
//
// With JK_FIND_RACES, each thread is a fiber of ThreadSanitizer's too, which is told that only
// barriers order a block's threads. Shuffles do not. No sanitizer may instrument this file.
#include <ucontext.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <utility>

#include "cpu/flush_subnormals.h"
#include "cuda_runtime.h"

#ifdef JK_FIND_RACES
#include <sanitizer/tsan_interface.h>
#endif

namespace cuda_on_host {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kHalfWarp = 16;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{128} << 10;

std::atomic<int64_t> launches{0};
std::atomic<int64_t> zeros{0};
std::atomic<bool> launches_fail{false};

#ifdef JK_FIND_RACES
constexpr bool kFindsRaces = true;
void* own_identity() { return __tsan_get_current_fiber(); }
void* new_identity() { return __tsan_create_fiber(0); }
void become(void* identity) { __tsan_switch_to_fiber(identity, __tsan_switch_to_fiber_no_sync); }
void publish(void* channel) { __tsan_release(channel); }
void observe(void* channel) { __tsan_acquire(channel); }
#else
constexpr bool kFindsRaces = false;
void* own_identity() { return nullptr; }
void* new_identity() { return nullptr; }
void become(void* /*identity*/) {}
void publish(void* /*channel*/) {}
void observe(void* /*channel*/) {}
#endif

// Where a stack left off. `swapcontext` would do, but makes a system call for every switch.
struct Place {
  void* buffer[5];
};

[[noreturn]] __attribute__((noinline)) void jump(Place& to) { __builtin_longjmp(to.buffer, 1); }

__attribute__((noinline)) void switch_stacks(Place& from, Place& to) {
  if (__builtin_setjmp(from.buffer) == 0) jump(to);
}

struct Fiber {
  Place place{};
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  void* identity = new_identity();
  Fiber* next = nullptr;
};

// A standard container would call `new` and `memmove`, in which ThreadSanitizer sees races.
class Queue {
 public:
  [[nodiscard]] unsigned size() const { return size_; }

  void push(Fiber* fiber) { last_ = (size_++ == 0 ? first_ : last_->next) = fiber; }

  Fiber* pop() {
    --size_;
    return std::exchange(first_, first_->next);
  }

 private:
  Fiber* first_ = nullptr;
  Fiber* last_ = nullptr;
  unsigned size_ = 0;
};

struct Barrier {
  Queue waiting;
  unsigned generation = 0;
  uint64_t channels[2] = {};  // Two, since a thread can be one barrier ahead of the others.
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
    void* const scheduler = own_identity();
    publish(&started_);
    while (finished_ < blockDim.x) {
      if (ready_.size() > 0) {
        current_ = ready_.pop();
      } else if (started_ < blockDim.x) {
        current_ = idle_fiber(used++);
      } else {
        fail("some threads wait at a barrier or shuffle that the others never reach");
      }
      become(current_->identity);
      switch_stacks(scheduler_, current_->place);
      become(scheduler);
    }
    observe(&scheduler_);
  }

  void sync() { wait_and_order(block_barrier_, blockDim.x); }

  void sync_lanes(unsigned mask) { wait_and_order(barrier_of(mask), __builtin_popcount(mask)); }

  // The values that the lanes of this warp offer.
  const uint64_t* share(unsigned mask, uint64_t value) {
    Barrier& barrier = barrier_of(mask);
    // Two sets of slots, since a lane can be one shuffle ahead of the others.
    uint64_t* slots = offered_[barrier.generation % 2];
    slots[threadIdx.x] = value;
    wait(barrier, __builtin_popcount(mask));
    return slots + threadIdx.x / kWarp * kWarp;
  }

 private:
  static void enter();

  Barrier& barrier_of(unsigned mask) {
    const bool whole = mask == 0xFFFFFFFFU;
    if (!whole && mask != 0xFFFFU << (threadIdx.x & kHalfWarp))
      fail("only operations of a whole warp, or of the thread's own half, are emulated");
    return lane_barriers_[whole ? 1 : 0][threadIdx.x / (whole ? kWarp : kHalfWarp)];
  }

  void wait_and_order(Barrier& barrier, unsigned members) {
    void* channel = &barrier.channels[barrier.generation % 2];
    publish(channel);
    wait(barrier, members);
    observe(channel);
  }

  Fiber* idle_fiber(size_t index) {
    if (index == fibers_.size()) {
      current_ = &fibers_.emplace_back();
      ucontext_t context;
      getcontext(&context);
      context.uc_stack.ss_sp = current_->stack.get();
      context.uc_stack.ss_size = kStackBytes;
      context.uc_link = nullptr;
      makecontext(&context, enter, 0);
      if (__builtin_setjmp(scheduler_.buffer) == 0) setcontext(&context);
    }
    return &fibers_[index];
  }

  void wait(Barrier& barrier, unsigned members) {
    if (barrier.waiting.size() + 1 == members) {
      while (barrier.waiting.size() > 0) ready_.push(barrier.waiting.pop());
      ++barrier.generation;
      return;
    }
    const dim3 own = threadIdx;
    barrier.waiting.push(current_);
    switch_stacks(current_->place, scheduler_);
    threadIdx = own;
  }

  const std::function<void()>* thread_ = nullptr;
  unsigned started_ = 0;
  unsigned finished_ = 0;
  Place scheduler_{};
  Fiber* current_ = nullptr;
  std::deque<Fiber> fibers_;
  Queue ready_;
  Barrier block_barrier_;
  Barrier lane_barriers_[2][kMaxThreads / kHalfWarp];
  uint64_t offered_[2][kMaxThreads] = {};
};

thread_local Block block;

void Block::enter() {
  for (;;) {
    switch_stacks(block.current_->place, block.scheduler_);
    do {
      threadIdx = dim3(block.started_++);
      observe(&block.started_);
      (*block.thread_)();
      publish(&block.scheduler_);
      ++block.finished_;
    } while (!kFindsRaces && block.started_ < blockDim.x);
  }
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > kMaxThreads ||
      launches_fail) {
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

unsigned vote(unsigned mask, bool yes) {
  const uint64_t* votes = block.share(mask, yes ? 1 : 0);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) bits |= static_cast<unsigned>(votes[lane]) << lane;
  return bits & mask;
}

void warp_barrier(unsigned mask) { block.sync_lanes(mask); }

float counting_zeros(float operand, float result) {
  if (operand == 0.0F) ++zeros;
  return result;
}

}  // namespace cuda_on_host

extern "C" int64_t launch_count() { return cuda_on_host::launches; }
extern "C" int64_t slow_zero_count() { return cuda_on_host::zeros; }
extern "C" void make_launches_fail(bool fail) { cuda_on_host::launches_fail = fail; }
extern "C" bool is_copy_in_flight() { return cuda_on_host::copy_in_flight; }

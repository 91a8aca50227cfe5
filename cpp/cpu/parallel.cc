#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "cpu/flush_subnormals.h"

namespace jk {
namespace {

struct Job {
  const std::function<void(int64_t)>* task = nullptr;
  int64_t count = 0;
  std::atomic<int64_t> next{0};
  std::atomic<int64_t> done{0};
};

// Runs tasks until none is left. A helper thread may start after `parallel_for` has returned. It
// then finds no index left, and so never touches `task`, which is on the caller's stack.
void drain(Job& job) {
  const FlushSubnormals flush;
  int64_t finished = 0;
  for (int64_t index = job.next++; index < job.count; index = job.next++) {
    (*job.task)(index);
    ++finished;
  }
  job.done += finished;
}

}  // namespace

// The caller takes tasks too, and then waits only for tasks that are already running. Waiting
// for the helpers themselves would deadlock when every thread of the pool is such a caller.
void parallel_for(xla::ffi::ThreadPool& pool, int64_t count,
                  const std::function<void(int64_t)>& task) {
  const auto job = std::make_shared<Job>();
  job->task = &task;
  job->count = count;
  const int64_t threads = count > 1 ? std::min(count, pool.num_threads()) : 1;
  for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule([job] { drain(*job); });
  drain(*job);
  while (job->done < count) std::this_thread::yield();
}

}  // namespace jk

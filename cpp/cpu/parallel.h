// Spreads work over XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

#include "xla/ffi/api/ffi.h"

namespace jk {

inline auto with_pool() { return xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>(); }

// Runs task(0) to task(count - 1), and returns when all are done. A task must not throw.
void parallel_for(xla::ffi::ThreadPool& pool, int64_t count,
                  const std::function<void(int64_t)>& task);

}  // namespace jk

#pragma once

#include <vector>

#include "cpu/chunks.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"

namespace jk {

inline void step_leaves(xla::ffi::ThreadPool& pool, int rule, const std::vector<Leaf>& leaves) {
  const DenseKernel kernel = active_kernels().dense[rule];
  const Chunks chunks(leaves);
  parallel_for(pool, chunks.count(), [&](int64_t chunk) { chunks.for_each_piece(chunk, kernel); });
}

}  // namespace jk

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

// Each leaf's total of what visit(leaf, begin, end) gives for its pieces, whatever the threads.
template <class Sums, class AnyLeaf, class Visit>
std::vector<Sums> sum_by_leaf(xla::ffi::ThreadPool& pool, const std::vector<AnyLeaf>& leaves,
                              Visit visit) {
  const Chunks chunks(leaves);
  // From one piece to the next, the chunk or the leaf advances, so their sum names the piece.
  std::vector<Sums> pieces(chunks.count() + leaves.size());
  parallel_for(pool, chunks.count(), [&](int64_t chunk) {
    chunks.for_each_piece(chunk, [&](const AnyLeaf& leaf, int64_t begin, int64_t end) {
      pieces[chunk + (&leaf - leaves.data())] = visit(leaf, begin, end);
    });
  });
  std::vector<Sums> totals(leaves.size());
  for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
    chunks.for_each_piece(chunk, [&](const AnyLeaf& leaf, int64_t /*begin*/, int64_t /*end*/) {
      const int64_t index = &leaf - leaves.data();
      for (size_t i = 0; i < totals[index].size(); ++i)
        totals[index][i] += pieces[chunk + index][i];
    });
  }
  return totals;
}

}  // namespace jk

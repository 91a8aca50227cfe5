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

// Calls visit(leaf, begin, end) on the pieces of the leaves in parallel, and returns each leaf's
// total of the results. They are added in a fixed order, so the totals do not depend on the
// threads.
template <class Sums, class AnyLeaf, class Visit>
std::vector<Sums> sum_by_leaf(xla::ffi::ThreadPool& pool, const std::vector<AnyLeaf>& leaves,
                              Visit visit) {
  const Chunks chunks(leaves);
  // A piece is the part of one leaf that is in one chunk. From one piece to the next, the index of
  // the chunk or of the leaf grows, so the sum of the two is a unique index for the piece.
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

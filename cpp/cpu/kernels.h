// What each instruction set offers. A kernel covers the range [begin, end) of its work.
#pragma once

#include <cstdint>

#include "core/leaf.h"
#include "core/sparse.h"

namespace jk {

using DenseKernel = void (*)(const Leaf& leaf, int64_t begin, int64_t end);
using SparseKernel = void (*)(const SparseCall& call, int64_t begin, int64_t end);

struct Kernels {
  const DenseKernel* dense;  // One for each of DenseRules, and then one for tapes.
  double (*sum_squares)(const Values& leaf, int64_t begin, int64_t end);
  const SparseKernel* sparse;  // One for each of SparseRules.
  int64_t (*sum_bags)(const BagCall& call, int64_t begin, int64_t end);  // Gives the largest id.
  void (*sum_segments)(const SortedRows& rows, int64_t begin, int64_t end);
  double (*sum_row_squares)(const SortedRows& rows, int64_t begin, int64_t end);
  // Adds to a sum for each result of the leaf's tape.
  void (*sum_tape)(const Leaf& leaf, int64_t begin, int64_t end, double* sums);
};

}  // namespace jk

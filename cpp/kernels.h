// What each instruction set offers. A kernel covers the elements [begin, end) of a leaf.
#pragma once

#include <cstdint>

#include "core/leaf.h"

namespace jk {

using DenseKernel = void (*)(const DenseLeaf& leaf, int64_t begin, int64_t end);

struct Kernels {
  const DenseKernel* dense;  // One for each of DenseRules.
  double (*sum_squares)(const NormLeaf& leaf, int64_t begin, int64_t end);
};

}  // namespace jk

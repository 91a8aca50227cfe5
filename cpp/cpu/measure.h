// Steps leaves, and takes the norms of their updates and new parameters while those are in the
// cache.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "core/tile.h"
#include "cpu/dispatch.h"
#include "cpu/step_leaves.h"

namespace jk {

// Where the norms go. Each array has one for each leaf, or is null if those norms are not wanted.
struct Norms {
  float* updates;
  float* params;
};

using Squares = std::array<double, 2>;  // Of the update, and of the parameter.

// Rounds `index` up to the start of a tile. The kernels for precise leaves and tapes step the tiles
// that start in their range, and tiles restart in each row. So only a range between such starts is
// exactly what they write.
inline int64_t next_start(const Leaf& leaf, int64_t index) {
  if (!leaf.precise && leaf.tape == nullptr) return index;
  const int64_t column = index % leaf.width;
  return index - column + std::min((column + kTileWidth - 1) / kTileWidth * kTileWidth, leaf.width);
}

inline Squares step_and_measure(int rule, Leaf leaf, int64_t begin, int64_t end, Norms wanted) {
  // The leaf is stepped and measured in runs of this many elements. A run is short, so that the
  // prefetches issued at its end keep the memory busy while it is measured.
  constexpr int64_t kRun = 1024;
  alignas(64) float scratch[kRun + kTileWidth];
  const Kernels& kernels = active_kernels();
  const bool measures_update = wanted.updates != nullptr && !is_set(leaf.skip);
  const bool borrows = measures_update && leaf.update.out == nullptr;
  // A plain bfloat16 leaf's update is bfloat16, which also keeps the leaf on its fast loop.
  const bool narrow = !leaf.precise && leaf.gradient.dtype == Dtype::kBfloat16 &&
                      leaf.param.dtype == Dtype::kBfloat16;
  if (borrows) leaf.update.dtype = narrow ? Dtype::kBfloat16 : Dtype::kFloat32;
  const auto sum = [&](const Stream& written, int64_t first, int64_t last) {
    return kernels.sum_squares({leaf.size, {written.out, nullptr, written.dtype}}, first, last);
  };
  Squares squares{};
  end = next_start(leaf, end);
  for (int64_t first = next_start(leaf, begin); first < end;) {
    const int64_t last = next_start(leaf, std::min(first + kRun, end));
    if (borrows) {
      // The update has no array, so this run of it goes to the scratch. The kernel indexes from the
      // start of the leaf, so the pointer is moved back until element `first` falls on scratch[0].
      leaf.update.out = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(scratch) -
                                                first * byte_width(leaf.update.dtype));
    }
    kernels.dense[rule](leaf, first, last);
    if (measures_update) squares[0] += sum(leaf.update, first, last);
    if (wanted.params != nullptr) squares[1] += sum(leaf.param, first, last);
    first = last;
  }
  return squares;
}

inline void step_and_measure(xla::ffi::ThreadPool& pool, int rule, const std::vector<Leaf>& leaves,
                             Norms norms) {
  const auto totals =
      sum_by_leaf<Squares>(pool, leaves, [&](const Leaf& leaf, int64_t begin, int64_t end) {
        return step_and_measure(rule, leaf, begin, end, norms);
      });
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (norms.updates != nullptr) norms.updates[i] = saturated(std::sqrt(totals[i][0]));
    if (norms.params != nullptr) norms.params[i] = saturated(std::sqrt(totals[i][1]));
  }
}

}  // namespace jk

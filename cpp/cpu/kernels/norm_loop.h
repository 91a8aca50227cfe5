// Sums the squares of a range of one leaf.
#pragma once

#include "core/leaf.h"
#include "cpu/kernels/access.h"
#include "cpu/kernels/cpu_team.h"

namespace jk {
inline namespace JK_TARGET {

// Element i goes to partial sum i % kNormSums on every instruction set, so all give equal bits.
inline constexpr int64_t kNormSums = 32;

// In float64 a float32's square is exact, and neither overflows nor underflows.
class SquareSums {
 public:
  template <class Access>
  JK_INLINE void add(const Stream& values, int64_t index) {
#pragma GCC unroll 4
    for (int64_t pair = 0; pair < kNormSums / kPair; ++pair) {
      const Pair x = read_ahead<Access>(values, index + pair * kPair);
      add(2 * pair, x.first);
      add(2 * pair + 1, x.second);
    }
  }

  JK_INLINE void add(const Floats* tile, int count) {
    for (int k = 0; k < CpuTeam::vectors(count); k += CpuTeam::kSums) {
      for (int i = 0; i < CpuTeam::kSums; ++i) add(i, tile[k + i]);
    }
  }

  [[nodiscard]] JK_INLINE double total() const {
    double total = 0;
    for (const Doubles sum : sums_) {
      for (int lane = 0; lane < kLanes / 2; ++lane) total += sum[lane];
    }
    return total;
  }

 private:
  JK_INLINE void add(int64_t vector, Floats x) {
    sums_[2 * vector] = add_square(sums_[2 * vector], to_doubles<0>(x));
    sums_[2 * vector + 1] = add_square(sums_[2 * vector + 1], to_doubles<1>(x));
  }

  Doubles sums_[2 * kNormSums / kLanes] = {};
};

static double sum_squares(const Values& leaf, int64_t begin, int64_t end) {
  const Stream values = leaf.stream;
  const int64_t tail = (end - begin) % kNormSums;
  SquareSums sums;
  if (values.dtype == Dtype::kFloat32) {
    for (int64_t i = begin; i < end - tail; i += kNormSums) sums.add<AllFloat32>(values, i);
  } else {
    for (int64_t i = begin; i < end - tail; i += kNormSums) sums.add<AnyDtype>(values, i);
  }
  if (tail > 0) {
    Tile<CpuTeam> tile;
    read_tile<CpuTeam>(tile, values, end - tail, static_cast<int>(tail));
    sums.add(tile, static_cast<int>(tail));
  }
  return sums.total();
}

}  // namespace JK_TARGET
}  // namespace jk

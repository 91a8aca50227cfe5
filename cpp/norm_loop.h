// Sums the squares of a range of one leaf.
#pragma once

#include "access.h"
#include "core/leaf.h"

namespace jk {
inline namespace JK_TARGET {

// Element i goes to partial sum i % kNormSums on every instruction set, so all give equal bits.
inline constexpr int64_t kNormSums = 32;

// In float64 a float32's square is exact, and neither overflows nor underflows.
class SquareSums {
 public:
  JK_INLINE void add(const Stream& values, int64_t index) {
#pragma GCC unroll 4
    for (int64_t pair = 0; pair < kNormSums / kPair; ++pair) {
      const Pair x = read_ahead<AnyDtype>(values, index + pair * kPair);
      sums_[4 * pair] += square(to_doubles<0>(x.first));
      sums_[4 * pair + 1] += square(to_doubles<1>(x.first));
      sums_[4 * pair + 2] += square(to_doubles<0>(x.second));
      sums_[4 * pair + 3] += square(to_doubles<1>(x.second));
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
  static JK_INLINE Doubles square(Doubles x) { return x * x; }

  Doubles sums_[2 * kNormSums / kLanes] = {};
};

static double sum_squares(const NormLeaf& leaf, int64_t begin, int64_t end) {
  const Stream values = leaf.values;
  const int64_t tail = (end - begin) % kNormSums;
  SquareSums sums;
  for (int64_t i = begin; i < end - tail; i += kNormSums) sums.add(values, i);
  if (tail > 0) {
    PaddedTail<kNormSums> padded;
    sums.add(padded.open(values, end - tail, tail), 0);
  }
  return sums.total();
}

}  // namespace JK_TARGET
}  // namespace jk

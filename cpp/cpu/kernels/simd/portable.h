// The primitives in plain vector C++, for any CPU and any number of lanes.
#pragma once

#include "core/rounding.h"
#include "cpu/kernels/simd/vector.h"

namespace jk {
inline namespace JK_TARGET {

template <>
JK_INLINE Floats square_root(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

JK_INLINE Bits widen(Halves x) { return __builtin_convertvector(x, Bits); }
JK_INLINE Halves narrow(Bits x) { return __builtin_convertvector(x, Halves); }
JK_INLINE Bits widen(Bytes x) { return widen(__builtin_convertvector(x, Halves)); }
JK_INLINE Bytes narrow_to_bytes(Bits x) { return __builtin_convertvector(narrow(x), Bytes); }
JK_INLINE Floats widen_float16(Halves x) { return from_float16<Floats>(widen(x)); }
JK_INLINE Halves narrow_float16(Floats x) { return narrow(nearest_float16(x)); }

template <int kHalf>
JK_INLINE Doubles to_doubles(Floats x) {
  Doubles wide{};
  for (int i = 0; i < kLanes / 2; ++i) wide[i] = x[kHalf * kLanes / 2 + i];
  return wide;
}

JK_INLINE Doubles add_square(Doubles sum, Doubles x) { return sum + x * x; }

}  // namespace JK_TARGET
}  // namespace jk

// Conversions between float32 and the 16-bit formats, each held in a 32-bit lane.
#pragma once

#include "core/lanes.h"

namespace jk {
inline namespace JK_TARGET {

inline constexpr uint32_t kHighHalf = 0xFFFF0000U;

// The nearest bfloat16, ties to even, in the high half. The low half is not cleared.
// A NaN must have a low half of zero, or the carry could turn it into a number.
template <class V>
JK_INLINE BitsOf<V> nearest_bfloat16_by_carry(V x) {
  const auto bits = bits_of(x);
  return bits + (0x7FFFU + ((bits >> 16) & 1U));
}

// The same, but `x` may be any result of arithmetic. A NaN is returned as it is: arithmetic gives
// only quiet NaNs, whose high half is a NaN too.
template <class V>
JK_INLINE BitsOf<V> nearest_bfloat16(V x) {
  return is_number(x) ? nearest_bfloat16_by_carry(x) : bits_of(x);
}

inline constexpr uint32_t kFloat16Rebias = (127U - 15U) << 23;
inline constexpr float kSmallestNormalFloat16 = 0x1p-14F;

template <class V>
JK_INLINE V from_float16(BitsOf<V> half) {
  const auto shifted = (half & 0x7FFFU) << 13;
  const auto normal = shifted + kFloat16Rebias;
  // A subnormal is read with a leading one, which is then subtracted: no step of this makes a
  // float32 subnormal, which the kernels flush.
  const auto subnormal = bits_of(bit_cast<V>(normal + (1U << 23)) - kSmallestNormalFloat16);
  const auto exponent = half & 0x7C00U;
  const auto finite = exponent == 0U ? subnormal : normal;
  return bit_cast<V>((exponent == 0x7C00U ? shifted | kInfinityBits : finite) |
                     ((half & 0x8000U) << 16));
}

// The nearest float16, ties to even, in the low half.
template <class V>
JK_INLINE BitsOf<V> nearest_float16(V x) {
  using Bits = BitsOf<V>;
  const V size = magnitude(x);
  const Bits bits = bits_of(size);
  const Bits normal = (bits - kFloat16Rebias + 0x0FFFU + ((bits >> 13) & 1U)) >> 13;
  // Just above 0.5, float32 values are as far apart as float16's subnormals, so adding 0.5 rounds
  // to one of those.
  const Bits subnormal = bits_of(size + 0.5F) - bits_of(0.5F);
  const Bits finite = size < kSmallestNormalFloat16 ? subnormal : normal;
  const Bits special = size >= 65536.0F ? splat<Bits>(0x7C00U) : splat<Bits>(0x7E00U);
  return (size < 65536.0F ? finite : special) | ((bits_of(x) >> 16) & 0x8000U);
}

}  // namespace JK_TARGET
}  // namespace jk

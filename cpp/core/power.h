// x^k from basic arithmetic alone. Each platform's powf rounds in its own way, and has no
// vector form; this gives the same bits everywhere, within 3 ulp for k up to 1.
#pragma once

#include "core/lanes.h"

namespace jk {
inline namespace JK_TARGET {

// Adding this to a float below 2^22 leaves its nearest integer in the low bits.
inline constexpr float kIntegerMagic = 0x1.8p23F;
inline constexpr uint32_t kIntegerMagicBits = 0x4B400000U;

template <class V>
JK_INLINE V nearest_integer(V x) {
  return (x + kIntegerMagic) - kIntegerMagic;
}

// log2(m) for m in [sqrt(1/2), sqrt(2)], from the series of atanh((m - 1) / (m + 1)).
template <class V>
JK_INLINE V log2_near_one(V m) {
  const V s = (m - 1.0F) / (m + 1.0F);
  const V z = s * s;
  const V series =
      2.88539008F + z * (0.961796694F + z * (0.577078016F + z * (0.412198583F + z * 0.320598898F)));
  return s * series;
}

// 2^f for f in [-1/2, 1/2], from the series of exp(f ln 2).
template <class V>
JK_INLINE V exp2_near_zero(V f) {
  const V high = 9.61812911e-3F + f * (1.33335581e-3F + f * (1.54035304e-4F + f * 1.52527338e-5F));
  return 1.0F + f * (0.693147181F + f * (0.240226507F + f * (5.55041087e-2F + f * high)));
}

// 2^n for a whole n in [-126, 127].
template <class V>
JK_INLINE V exp2_of_integer(V n) {
  return bit_cast<V>((bits_of(n + kIntegerMagic) + 127U) << 23);
}

// For x >= 0 and k >= 0.
template <class V>
JK_INLINE V power(V x, float k) {
  if (k == 0.5F) return square_root(x);
  if (k == 0.0F) return splat<V>(1.0F);

  constexpr uint32_t kSqrtHalfBits = 0x3F3504F3U;
  const auto shifted = bits_of(x) + (0x3F800000U - kSqrtHalfBits);
  const V mantissa = bit_cast<V>((shifted & 0x007FFFFFU) + kSqrtHalfBits);
  const V exponent = bit_cast<V>((shifted >> 23) + kIntegerMagicBits) - (kIntegerMagic + 127.0F);

  // k is split so that its product with the exponent, the large part of the result, is exact.
  const auto k_high = bit_cast<float>(bits_of(k) & 0xFFFFF000U);
  const V large = k_high * exponent;
  const V small = (k - k_high) * exponent + k * log2_near_one(mantissa);
  const V whole = nearest_integer(large + small);
  const V fraction = (large - whole) + small;

  // 2^whole is applied as two factors, each within the range of `exp2_of_integer`. So a result that
  // is out of float32's range becomes zero or infinity.
  const V limit = splat<V>(250.0F);
  const V clamped = whole > limit ? limit : (whole < -limit ? -limit : whole);
  const V half = nearest_integer(clamped * 0.5F);
  const V result =
      exp2_near_zero(fraction) * exp2_of_integer(half) * exp2_of_integer(clamped - half);
  // Zero, infinity and NaN are their own powers.
  return x > 0.0F ? (bits_of(x) < kInfinityBits ? result : x) : x;
}

}  // namespace JK_TARGET
}  // namespace jk

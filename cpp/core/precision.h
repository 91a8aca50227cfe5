// Noise, rounding to 16 bits, master weights and block-scaled codes, on a value type V.
// The twins are jaxopt_kernels/reference/rounding.py and blocks.py, which give the reasons.
#pragma once

#include "core/leaf.h"
#include "core/power.h"
#include "core/rounding.h"

namespace jk {
inline namespace JK_TARGET {

inline constexpr uint32_t kGolden = 0x9E3779B1U;
inline constexpr uint32_t kHalfNoise = 0x8000U;
inline constexpr float kLargestBfloat16 = 0x1.FEp127F;
inline constexpr float kLargestScale = 0x1p126F;  // Its inverse is the smallest normal float32.

template <class Bits>
JK_INLINE Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

// The hash of the element at index `first + place`. The two terms are multiplied separately because
// `place` is a constant, so its product is computed while compiling.
template <class Bits>
JK_INLINE Bits element_hash(uint32_t leaf_key, uint32_t first, Bits place) {
  return mix((leaf_key + first * kGolden) + place * kGolden);
}

// Derives 16 bits of noise from an element's hash. `stream` says what they round: 0 is the
// parameter, and 1 + i is slot i of the state.
template <class Bits>
JK_INLINE Bits noise_of(Bits hash, int stream) {
  if (stream > 3) return mix(hash + stream * kGolden) >> 16;
  const uint32_t later = stream == 2 ? 0x85EBCA6BU : 0xC2B2AE35U;
  return (hash * (stream == 0 ? 1U : stream == 1 ? kGolden : later)) >> 16;
}

template <class V>
JK_INLINE V round_down(V x) {
  const V nearest = nearest_integer(x);
  return nearest > x ? nearest - 1.0F : nearest;
}

template <class V>
JK_INLINE V uniform(BitsOf<V> noise) {
  return bit_cast<V>((noise << 7) | bits_of(1.0F)) - 1.0F;
}

template <class V>
JK_INLINE V with_sign_of(V x, V size) {
  return bit_cast<V>((bits_of(size) & ~kSignBit) | (bits_of(x) & kSignBit));
}

// A cheaper `to_float16_grid`, for a `size` that is zero or in float16's normal range.
template <class V>
JK_INLINE V on_normal_float16_grid(V size, BitsOf<V> noise) {
  return bit_cast<V>((bits_of(size) + (noise >> 3)) & 0xFFFFE000U);
}

// A cheaper `to_float16_grid`, for a magnitude that is known to be within float16's range.
template <class V>
JK_INLINE V on_float16_grid(V size, BitsOf<V> noise) {
  const V normal = on_normal_float16_grid(size, noise);
  // `normal` is right for zero too, so only subnormals need the code below, and they are rare.
  // Subtracting 1 wraps a zero around to the largest integer, so that it passes the test.
  const bool is_usual = none_below(bits_of(size) - 1U, bits_of(kSmallestNormalFloat16) - 1U);
  if (__builtin_expect(is_usual, true)) return normal;
  const V units = size * 0x1p24F;
  const V whole = round_down(units);
  const V subnormal = (units - whole + uniform<V>(noise) >= 1.0F ? whole + 1.0F : whole) * 0x1p-24F;
  return size < kSmallestNormalFloat16 ? subnormal : normal;
}

// A cheaper `to_bfloat16_grid`, for a number that is known to be within bfloat16's range.
template <class V>
JK_INLINE V on_bfloat16_grid(V x, BitsOf<V> noise) {
  return bit_cast<V>((bits_of(x) + noise) & kHighHalf);
}

// Rounds x to one of its two neighbours in the 16-bit dtype, and returns that as a float32. It adds
// the noise to the bits that the dtype lacks, and then clears those bits. So random noise rounds
// stochastically, kHalfNoise rounds to nearest, and a noise of 0 truncates.
template <class V>
JK_INLINE V to_bfloat16_grid(V x, BitsOf<V> noise) {
  // A value past the largest bfloat16 is rounded to nearest, and a NaN gets no noise at all.
  const auto beyond = is_number(x) ? splat<BitsOf<V>>(kHalfNoise) : BitsOf<V>{};
  return on_bfloat16_grid(x, magnitude(x) <= kLargestBfloat16 ? noise : beyond);
}

template <class V>
JK_INLINE V to_float16_grid(V x, BitsOf<V> noise) {
  const V size = magnitude(x);
  const V beyond = size < 65520.0F ? splat<V>(65504.0F) : size * bit_cast<float>(kInfinityBits);
  return with_sign_of(x, size <= 65504.0F ? on_float16_grid(size, noise) : beyond);
}

template <class V>
JK_INLINE V join_float16_master(V p, V remainder) {
  const V last_place = magnitude(p) * 0x1p-10F;
  return magnitude(remainder) <= (last_place > 0x1p-24F ? last_place : splat<V>(0x1p-24F))
             ? p + remainder
             : p;
}

template <class V>
JK_INLINE V join_bfloat16_master(V p, BitsOf<V> remainder, Dtype dtype) {
  const uint32_t sign = dtype == Dtype::kInt16 ? 0x8000U : 0U;
  const V master = bit_cast<V>(bits_of(p) + ((remainder ^ sign) - sign));
  return magnitude(p) > 0.0F ? (magnitude(p) < bit_cast<float>(kInfinityBits) ? master : p) : p;
}

// The codes of block-scaled state. `share` is an element's magnitude over its block's scale, at
// most 1.
struct Float16Code {
  static constexpr float kTop = 0x1p15F;

  template <class V>
  static JK_INLINE V decode(V code, float scale) {
    return code * (1 / kTop) * scale;
  }

  template <class V>
  static JK_INLINE V encode(V x, V share, BitsOf<V> noise) {
    const V exact = share * kTop;
    const auto checked = x == 0.0F ? ~BitsOf<V>{} : bits_of(exact);
    if (__builtin_expect(none_below(checked, bits_of(kSmallestNormalFloat16)), true)) {
      // No code is subnormal, so none has to be raised to the least one.
      const auto sign = x == 0.0F ? BitsOf<V>{} : bits_of(x) & kSignBit;
      return bit_cast<V>(bits_of(on_normal_float16_grid(exact, noise)) | sign);
    }
    const V code = on_float16_grid(exact, noise);
    const V size = x != 0.0F ? (code > 0x1p-24F ? code : splat<V>(0x1p-24F)) : code;
    return x < 0.0F ? -size : size;
  }
};

// An integer code is taken from the float32 `1 + share * kSpan`: it is that number's bits, less the
// bits of 1, shifted right by kShift. So the codes are spaced like floats, evenly between one power
// of two and the next. A signed code's top bit is the sign.
template <int kBits, bool kSigned, int kShift>
struct IntegerCode {
  static constexpr uint32_t kSign = 1U << (kBits - 1);
  static constexpr uint32_t kTop = kSigned ? kSign - 1 : 2 * kSign - 1;
  static constexpr uint32_t kSteps = 1U << (23 - kShift);
  static constexpr float kSpan =
      static_cast<float>((kSteps + kTop % kSteps) << (kTop / kSteps)) / kSteps - 1;

  template <class V>
  static JK_INLINE V decode(BitsOf<V> code, float scale) {
    const V size = (bit_cast<V>(((code & kTop) << kShift) + bits_of(1.0F)) - 1.0F) * (1 / kSpan);
    return (kSigned ? bit_cast<V>(bits_of(size) | ((code << (32 - kBits)) & kSignBit)) : size) *
           scale;
  }

  template <class V>
  static JK_INLINE BitsOf<V> encode(V x, V share, BitsOf<V> noise) {
    const V point = share * kSpan + 1.0F;
    const auto code = (bits_of(point) - bits_of(1.0F) + (noise << (kShift - 16))) >> kShift;
    if constexpr (kSigned) {
      return x < 0.0F ? code | kSign : code;
    } else {
      const BitsOf<V> least = BitsOf<V>(x != 0.0F) & 1U;  // A vector's "true" has all bits set.
      return code > least ? code : least;
    }
  }
};

using Int8Code = IntegerCode<8, true, 19>;
using Uint8Code = IntegerCode<8, false, 19>;
using Int4Code = IntegerCode<4, true, 22>;
using Uint4Code = IntegerCode<4, false, 23>;

}  // namespace JK_TARGET
}  // namespace jk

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

template <class Bits>
JK_INLINE Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

template <class Bits>
JK_INLINE Bits element_hash(uint32_t leaf_key, Bits index) {
  return mix(leaf_key + index * kGolden);
}

// 16 bits for the parameter (stream 0) or a slot of the state (1 and 2).
template <class Bits>
JK_INLINE Bits noise_of(Bits hash, int stream) {
  return (hash * (stream == 0 ? 1U : stream == 1 ? kGolden : 0x85EBCA6BU)) >> 16;
}

// Between floats and the whole numbers below 2^22.
template <class V>
JK_INLINE V from_whole(BitsOf<V> whole) {
  return bit_cast<V>(whole | kIntegerMagicBits) - kIntegerMagic;
}

template <class V>
JK_INLINE BitsOf<V> to_whole(V x) {
  return bits_of(x + kIntegerMagic) - kIntegerMagicBits;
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

// For a size within float16's range.
template <class V>
JK_INLINE V on_float16_grid(V size, BitsOf<V> noise) {
  const V normal = bit_cast<V>((bits_of(size) + (noise >> 3)) & 0xFFFFE000U);
  const V units = size * 0x1p24F;
  const V whole = round_down(units);
  const V subnormal = (units - whole + uniform<V>(noise) >= 1.0F ? whole + 1.0F : whole) * 0x1p-24F;
  return size < kSmallestNormalFloat16 ? subnormal : normal;
}

// One of the two values of a 16-bit dtype around x: it adds the noise below the last place, and
// truncates.
template <class V>
JK_INLINE V to_bfloat16_grid(V x, BitsOf<V> noise) {
  // Past the largest value it rounds to nearest, and a NaN not at all.
  const auto beyond = is_number(x) ? splat<BitsOf<V>>(kHalfNoise) : BitsOf<V>{};
  return bit_cast<V>((bits_of(x) + (magnitude(x) <= 0x1.FEp127F ? noise : beyond)) & kHighHalf);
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

// The codes of block-scaled state. A code c stands for scale * (c / top)^power.
template <Dtype kCode>
struct Code {
  static constexpr double kTopRaised = kCode == Dtype::kFloat16 ? 0x1p15
                                       : kCode == Dtype::kInt8  ? 127.0 * 127
                                                                : 255.0 * 255 * 255 * 255;

  template <class V>
  static JK_INLINE V raised(V code) {
    if constexpr (kCode == Dtype::kFloat16) {
      return code;
    } else if constexpr (kCode == Dtype::kInt8) {
      return code * magnitude(code);
    } else {
      return (code * code) * (code * code);
    }
  }

  template <class V>
  static JK_INLINE V decode(V code, float scale) {
    return raised(code) * static_cast<float>(1 / kTopRaised) * scale;
  }

  template <class V>
  static JK_INLINE V encode(V x, float inverse_scale, BitsOf<V> noise) {
    const V share = magnitude(x) * inverse_scale;
    const V target = (share < 1.0F ? share : (share >= 1.0F ? splat<V>(1.0F) : V{})) *
                     static_cast<float>(kTopRaised);
    if constexpr (kCode == Dtype::kFloat16) {
      return with_sign_of(x, not_vanished(x, on_float16_grid(target, noise), 0x1p-24F));
    } else {
      const V below = round_down(square_root(kCode == Dtype::kInt8 ? target : square_root(target)));
      const V low = raised(below);
      const V code =
          target - low > uniform<V>(noise) * (raised(below + 1.0F) - low) ? below + 1.0F : below;
      return kCode == Dtype::kInt8 ? with_sign_of(x, code) : not_vanished(x, code, 1.0F);
    }
  }

  template <class V>
  static JK_INLINE V not_vanished(V x, V code, float least) {
    return x != 0.0F ? (code < least ? splat<V>(least) : code) : code;
  }
};

}  // namespace JK_TARGET
}  // namespace jk

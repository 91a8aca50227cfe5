// The primitives on AVX-512 (F, BW, DQ and VL).
//
// They use the masked intrinsics with a full mask, which compile to the plain instructions:
// GCC 12 warns that the unmasked ones read an uninitialised value.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace jk {
inline namespace JK_TARGET {

inline constexpr __mmask16 kAllLanes = 0xFFFF;

template <>
JK_INLINE Floats square_root(Floats x) {
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
}

JK_INLINE Bits widen(Halves x) { return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(x))); }
JK_INLINE Halves narrow(Bits x) { return __builtin_convertvector(x, Halves); }
JK_INLINE Floats widen_float16(Halves x) { return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(x)); }

JK_INLINE Halves narrow_float16(Floats x) {
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

template <int kHalf>
JK_INLINE Doubles to_doubles(Floats x) {
  return _mm512_maskz_cvtps_pd(0xFF, _mm512_extractf32x8_ps(x, kHalf));
}

}  // namespace JK_TARGET
}  // namespace jk

// The primitives on AVX2 with F16C and FMA.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/simd/vector.h"

namespace jk {
inline namespace JK_TARGET {

template <>
JK_INLINE Floats square_root(Floats x) {
  return _mm256_sqrt_ps(x);
}

template <>
JK_INLINE bool none_below(Bits x, uint32_t least) {
  return _mm256_movemask_epi8(bit_cast<__m256i>(x < least)) == 0;
}

template <>
JK_INLINE bool none_above(Bits x, uint32_t most) {
  const auto is_above = bit_cast<IntsOf<Floats>>(x) > static_cast<int32_t>(most);
  return _mm256_movemask_epi8(bit_cast<__m256i>(is_above)) == 0;
}

JK_INLINE Bits widen(Halves x) {
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)));
}

JK_INLINE Halves narrow(Bits x) {
  const auto wide = bit_cast<__m256i>(x);
  return bit_cast<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

JK_INLINE Bits widen(Bytes x) {
  return bit_cast<Bits>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x))));
}

JK_INLINE Bytes narrow_to_bytes(Bits x) {
  const auto halves = bit_cast<__m128i>(narrow(x));
  return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

JK_INLINE Floats widen_float16(Halves x) { return _mm256_cvtph_ps(bit_cast<__m128i>(x)); }
JK_INLINE Halves narrow_float16(Floats x) {
  return bit_cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

template <int kHalf>
JK_INLINE Doubles to_doubles(Floats x) {
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, kHalf));
}

JK_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm256_fmadd_pd(x, x, sum); }

}  // namespace JK_TARGET
}  // namespace jk

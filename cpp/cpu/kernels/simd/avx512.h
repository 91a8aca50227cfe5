// The primitives on AVX-512 (F, BW, DQ and VL), with or without its bfloat16 conversions.
//
// They use the masked intrinsics with a full mask, which compile to the plain instructions:
// GCC 12 warns that the unmasked ones read an uninitialised value.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/simd/vector.h"

namespace jk {
inline namespace JK_TARGET {

using Pairs = uint64_t __attribute__((vector_size(64)));

inline constexpr __mmask16 kAllLanes = 0xFFFF;

template <>
JK_INLINE Floats square_root(Floats x) {
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
}

template <>
JK_INLINE bool none_below(Bits x, uint32_t least) {
  return _mm512_cmplt_epu32_mask(bit_cast<__m512i>(x), bit_cast<__m512i>(splat<Bits>(least))) == 0;
}

template <>
JK_INLINE bool none_above(Bits x, uint32_t most) {
  return _mm512_cmpgt_epu32_mask(bit_cast<__m512i>(x), bit_cast<__m512i>(splat<Bits>(most))) == 0;
}

JK_INLINE Nibbles narrow_to_nibbles(Bits x) {
  const auto pairs = bit_cast<Pairs>(x);
  const __m128i bytes = _mm512_maskz_cvtepi64_epi8(0xFF, bit_cast<__m512i>(pairs | pairs >> 28));
  return _mm_cvtsi128_si64(bytes);
}

JK_INLINE Bits widen(Halves x) {
  return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(x)));
}
JK_INLINE Halves narrow(Bits x) { return __builtin_convertvector(x, Halves); }
JK_INLINE Bits widen(Bytes x) {
  return bit_cast<Bits>(_mm512_maskz_cvtepu8_epi32(kAllLanes, bit_cast<__m128i>(x)));
}
JK_INLINE Bytes narrow_to_bytes(Bits x) {
  return bit_cast<Bytes>(_mm512_maskz_cvtepi32_epi8(kAllLanes, bit_cast<__m512i>(x)));
}
JK_INLINE Floats widen_float16(Halves x) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(x));
}

JK_INLINE Halves narrow_float16(Floats x) {
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

template <int kHalf>
JK_INLINE Doubles to_doubles(Floats x) {
  return _mm512_maskz_cvtps_pd(0xFF, _mm512_extractf32x8_ps(x, kHalf));
}

JK_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm512_fmadd_pd(x, x, sum); }

template <class T>
JK_INLINE T load_first(const void* from, int64_t bytes) {
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  return load<T>(&wide);
}

template <class T>
JK_INLINE void store_first(void* to, T value, int64_t bytes) {
  __m512i wide{};
  store(&wide, value);
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, wide);
}

#ifdef JK_AVX512_BF16
// The nearest bfloat16s, ties to even: first those of `first`, then those of `second`.
JK_INLINE Bits concatenate_bfloat16(Floats first, Floats second) {
  return bit_cast<Bits>(_mm512_cvtne2ps_pbh(second, first));
}

// The same, taking from each in turn.
JK_INLINE Bits interleave_bfloat16(Floats first, Floats second) {
  const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto order = bit_cast<__m512i>(lanes | ((lanes + 16U) << 16));
  return bit_cast<Bits>(
      _mm512_permutexvar_epi16(order, bit_cast<__m512i>(concatenate_bfloat16(first, second))));
}
#endif

}  // namespace JK_TARGET
}  // namespace jk

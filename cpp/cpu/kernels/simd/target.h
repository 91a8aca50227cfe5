// Picks the primitives of the instruction set being compiled. Each set supplies:
//
//   square_root                      correctly rounded
//   widen, narrow, narrow_to_bytes   between 32-bit lanes and narrower ones, for values that fit
//   narrow_to_nibbles                the same for 4 bits, or else the one below
//   widen_float16, narrow_float16    to nearest, ties to even
//   to_doubles<half>                 the low or high half of the lanes
//   add_square                       of a widened float32, which is exact, so it may be fused
#pragma once

#if defined(JK_AVX512) || defined(JK_AVX512_BF16)
#include "cpu/kernels/simd/avx512.h"
#elif defined(JK_AVX2)
#include "cpu/kernels/simd/avx2.h"
#elif defined(JK_NEON)
#include "cpu/kernels/simd/neon.h"
#else
#include "cpu/kernels/simd/portable.h"
#endif

#if !defined(JK_AVX512) && !defined(JK_AVX512_BF16)
namespace jk {
inline namespace JK_TARGET {

JK_INLINE Nibbles narrow_to_nibbles(Bits x) {
  uint64_t words[(kLanes + 7) / 8] = {};
  store(words, narrow_to_bytes(x));
  uint64_t all = 0;
  for (size_t i = 0; i < sizeof words / sizeof *words; ++i) {
    uint64_t word = (words[i] | words[i] >> 4) & 0x00FF00FF00FF00FFU;
    word = (word | word >> 8) & 0x0000FFFF0000FFFFU;
    all |= uint64_t{static_cast<uint32_t>(word | word >> 16)} << (32 * i);
  }
  return static_cast<Nibbles>(all);
}

}  // namespace JK_TARGET
}  // namespace jk
#endif

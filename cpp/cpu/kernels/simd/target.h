// Picks the primitives of the instruction set being compiled. Each set supplies:
//
//   square_root                      correctly rounded
//   widen, narrow, narrow_to_bytes   between 32-bit lanes and narrower ones, for values that fit
//   narrow_to_nibbles                the same for 4 bits, or else the one below
//   widen_float16, narrow_float16    to nearest, ties to even
//   to_doubles<half>                 the low or high half of the lanes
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
  uint64_t all = 0;
  store(&all, narrow_to_bytes(x));
  all = (all | all >> 4) & 0x00FF00FF00FF00FFU;
  all = (all | all >> 8) & 0x0000FFFF0000FFFFU;
  return static_cast<Nibbles>(all | all >> 16);
}

}  // namespace JK_TARGET
}  // namespace jk
#endif

// Picks the primitives of the instruction set being compiled. Each set supplies:
//
//   square_root                      correctly rounded
//   widen, narrow, narrow_to_bytes   between 32-bit lanes and narrower ones, for values that fit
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

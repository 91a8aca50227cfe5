// The primitives on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "cpu/kernels/simd/vector.h"

namespace jk {
inline namespace JK_TARGET {

template <>
JK_INLINE Floats square_root(Floats x) {
  return vsqrtq_f32(x);
}

JK_INLINE Bits widen(Halves x) { return vmovl_u16(x); }
JK_INLINE Halves narrow(Bits x) { return vmovn_u32(x); }
JK_INLINE Bits widen(Bytes x) { return widen(__builtin_convertvector(x, Halves)); }
JK_INLINE Bytes narrow_to_bytes(Bits x) { return __builtin_convertvector(narrow(x), Bytes); }
JK_INLINE Floats widen_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
JK_INLINE Halves narrow_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

template <int kHalf>
JK_INLINE Doubles to_doubles(Floats x) {
  return vcvt_f64_f32(kHalf == 0 ? vget_low_f32(x) : vget_high_f32(x));
}

JK_INLINE Doubles add_square(Doubles sum, Doubles x) { return vfmaq_f64(sum, x, x); }

}  // namespace JK_TARGET
}  // namespace jk

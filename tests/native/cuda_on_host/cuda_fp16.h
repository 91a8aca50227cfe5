#pragma once

#include "core/rounding.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half half) { return half.bits; }
inline float __half2float(__half half) { return jk::from_float16<float>(half.bits); }
inline __half __float2half_rn(float x) { return {static_cast<uint16_t>(jk::nearest_float16(x))}; }

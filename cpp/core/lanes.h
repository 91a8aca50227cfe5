// Arithmetic on a value type V: `float`, or a GCC/Clang vector of floats.
//
// Both have the usual operators and `mask ? a : b`, so code written on V serves both.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portability.h"

namespace jk {
inline namespace JK_TARGET {

template <class V>
struct Lanes {
  // GCC drops a dependent vector_size from a `using` alias.
  typedef uint32_t Bits __attribute__((vector_size(sizeof(V))));  // NOLINT(modernize-use-using)
  typedef int32_t Ints __attribute__((vector_size(sizeof(V))));   // NOLINT(modernize-use-using)
};

template <>
struct Lanes<float> {
  using Bits = uint32_t;
  using Ints = int32_t;
};

template <class V>
using BitsOf = typename Lanes<V>::Bits;
template <class V>
using IntsOf = typename Lanes<V>::Ints;

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;

template <class To, class From>
JK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class Scalar>
JK_INLINE V splat(Scalar value) {
  return value - V{};  // Subtracting keeps the sign of a zero; adding would not.
}

template <class V>
JK_INLINE BitsOf<V> bits_of(V x) {
  return bit_cast<BitsOf<V>>(x);
}

template <class V>
JK_INLINE V magnitude(V x) {
  return bit_cast<V>(bits_of(x) & ~kSignBit);
}

#ifdef __CUDA_ARCH__
template <>
JK_INLINE float magnitude(float x) {
  return fabsf(x);  // It becomes part of the instruction that reads it.
}
#endif

template <class V>
JK_INLINE auto is_number(V x) {
  return x == x;  // NOLINT(misc-redundant-expression)
}

// Tests one of a rule's scalars for zero. The kernels flush subnormals, so those count as zero. On
// a CPU the test is on the bits, because the integer unit is idle, while a comparison of floats
// would compete with the vector arithmetic.
JK_INLINE bool is_zero(float x) {
#ifdef __CUDA_ARCH__
  return x == 0.0F;
#else
  return (bits_of(x) & kInfinityBits) == 0;
#endif
}

template <class V>
JK_INLINE auto is_finite(V x) {
  return magnitude(x) <= 0x1.FFFFFEp127F;
}

// -1 or 1, or x itself where it is zero or NaN.
template <class V>
JK_INLINE V sign(V x) {
  const V unit = bit_cast<V>((bits_of(x) & kSignBit) | bits_of(splat<V>(1.0F)));
  return magnitude(x) > 0.0F ? unit : x;
}

// Correctly rounded. Each instruction set defines it for its own vector.
template <class V>
JK_INLINE V square_root(V x);

// Returns true only if no lane is below `least`, but may return false even then. Callers use it
// only to choose a shortcut, so this default is always safe. An instruction set specializes it for
// its vector type only if it has a fast test.
template <class Bits>
JK_INLINE bool none_below(Bits /*x*/, uint32_t /*least*/) {
  return false;
}

// Like `none_below`, but true only if no lane is above `most`. All values must be below 2^31.
template <class Bits>
JK_INLINE bool none_above(Bits /*x*/, uint32_t /*most*/) {
  return false;
}

template <class V>
JK_INLINE V quotient(V x, V divisor) {
  return x / divisor;
}

// Returns min(x, 1). `x` must not be negative or NaN.
template <class V>
JK_INLINE V at_most_one(V x) {
  return x < 1.0F ? x : splat<V>(1.0F);
}

#ifdef __CUDA_RUNTIME_H__
template <>
JK_INLINE float at_most_one(float x) {
  return fminf(x, 1.0F);
}

// A GPU's exact square root and division call a slow routine when x is zero, which is common: fresh
// state and unused rows are all zeros. So these functions compute with 1 in place of a zero, and
// multiply the result by that zero. The bits are the same.
template <>
JK_INLINE float square_root(float x) {
  const float root = __fsqrt_rn(x == 0.0F ? 1.0F : x);
  return x == 0.0F ? x * root : root;
}

template <>
JK_INLINE float quotient(float x, float divisor) {
  const float result = __fdiv_rn(x == 0.0F ? 1.0F : x, divisor);
  return x == 0.0F ? x * result : result;
}
#else
template <>
JK_INLINE float square_root(float x) {
  return __builtin_sqrtf(x);
}
#endif

}  // namespace JK_TARGET
}  // namespace jk

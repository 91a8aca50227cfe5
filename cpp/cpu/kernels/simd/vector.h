// The vector types of the instruction set being compiled, JK_LANES floats wide.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/lanes.h"

namespace jk {
inline namespace JK_TARGET {

inline constexpr int kLanes = JK_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = BitsOf<Floats>;
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Nibbles =
    std::conditional_t<kLanes == 16, uint64_t, std::conditional_t<kLanes == 8, uint32_t, uint16_t>>;
using Doubles = double __attribute__((vector_size(4 * kLanes)));

template <class T>
JK_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JK_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

#if !defined(JK_AVX512) && !defined(JK_AVX512_BF16)  // Those have masked accesses.
// The first bytes of a vector, and zeros for the rest.
template <class T>
JK_INLINE T load_first(const void* from, int64_t bytes) {
  T value{};
  memcpy(&value, from, bytes);
  return value;
}

template <class T>
JK_INLINE void store_first(void* to, T value, int64_t bytes) {
  memcpy(to, &value, bytes);
}
#endif

}  // namespace JK_TARGET
}  // namespace jk

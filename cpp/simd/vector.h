// The vector types of the instruction set being compiled, JK_LANES floats wide.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/lanes.h"

namespace jk {
inline namespace JK_TARGET {

inline constexpr int kLanes = JK_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = BitsOf<Floats>;
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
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

}  // namespace JK_TARGET
}  // namespace jk

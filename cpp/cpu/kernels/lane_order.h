// Two ways to spread 2 * kLanes neighbouring integers over the lanes of two vectors.
#pragma once

#include <type_traits>

#include "cpu/kernels/cpu_team.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

struct BitsPair {
  Bits first, second;
};

// The first vector has the first half. Only this order can be mixed with float32 and float16.
struct InHalves {
  // The place of each lane of the first or second vector, among the elements of both.
  static JK_INLINE Bits places(int vector) { return FullTeam::places(vector); }

  template <int kBits>
  static JK_INLINE BitsPair read(const void* array, int64_t index) {
    static_assert(kBits == 16);
    const uint16_t* from = static_cast<const uint16_t*>(array) + index;
    return {widen(load<Halves>(from)), widen(load<Halves>(from + kLanes))};
  }

  template <int kBits>
  static JK_INLINE void write(void* array, int64_t index, BitsPair values) {
    static_assert(kBits == 16);
    uint16_t* to = static_cast<uint16_t*>(array) + index;
    store(to, narrow(values.first));
    store(to + kLanes, narrow(values.second));
  }
};

// The first vector has the even elements, and the second the odd ones. Two neighbours in memory
// then belong to the same lane, so a shift takes them apart or puts them together.
struct EvenAndOdd {
  static JK_INLINE Bits places(int vector) {
    return 2U * FullTeam::places(0) + static_cast<uint32_t>(vector);
  }

  template <int kBits>
  static JK_INLINE BitsPair read(const void* array, int64_t index) {
    const char* from = static_cast<const char*>(array) + (index >> 1) * (kBits / 4);
    Bits both;
    if constexpr (kBits == 16) {
      both = load<Bits>(from);
    } else {
      both = widen(load<std::conditional_t<kBits == 8, Halves, Bytes>>(from));
    }
    return {both & ((1U << kBits) - 1), both >> kBits};
  }

  template <int kBits>
  static JK_INLINE void write(void* array, int64_t index, BitsPair values) {
    char* to = static_cast<char*>(array) + (index >> 1) * (kBits / 4);
    const Bits both = values.first | values.second << kBits;
    if constexpr (kBits == 16) {
      store(to, both);
    } else if constexpr (kBits == 8) {
      store(to, narrow(both));
    } else {
      store(to, narrow_to_bytes(both));
    }
  }
};

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

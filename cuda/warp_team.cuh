// One warp as a team: see core/tile.h. Lane i holds the elements i, i + 32, and so on.
#pragma once

#include "core/tile.h"
#include "launch.cuh"

namespace jk::cuda {

inline constexpr int kWarpsPerBlock = kThreads / kWarp;

inline int64_t blocks_for_warps(int64_t warps) {
  return (warps + kWarpsPerBlock - 1) / kWarpsPerBlock;
}

JK_DEVICE int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarp;
}

struct WarpTeam {
  using V = float;
  static constexpr int kVectors = kTileWidth / kWarp;
  static constexpr int kSums = 1;

  // A constant, so that the loops unroll and a tile stays in registers.
  static JK_DEVICE constexpr int vectors(int /*count*/) { return kVectors; }
  static JK_DEVICE int element(int k) { return k * kWarp + static_cast<int>(threadIdx.x % kWarp); }
  static JK_DEVICE bool leads() { return element(0) == 0; }

  template <class Visit>
  static JK_DEVICE void read(const void* data, Dtype dtype, int64_t index, int count, Visit visit) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k)
      visit(k, element(k) < count ? read_one({data, nullptr, dtype}, index + element(k)) : 0.0F);
  }

  template <class Value>
  static JK_DEVICE void write(void* data, Dtype dtype, int64_t index, int count, Value value) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if (element(k) < count) write_one({nullptr, data, dtype}, index + element(k), value(k));
    }
  }

  template <class Element, class Visit>
  static JK_DEVICE void read_bits(const void* data, int64_t index, int count, Visit visit) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k)
      visit(k, element(k) < count ? uint32_t{static_cast<const Element*>(data)[index + element(k)]}
                                  : 0U);
  }

  template <class Element, class Value>
  static JK_DEVICE void write_bits(void* data, int64_t index, int count, Value value) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if (element(k) < count)
        static_cast<Element*>(data)[index + element(k)] = static_cast<Element>(value(k));
    }
  }

  static JK_DEVICE uint32_t places(int k) { return element(k); }

  static JK_DEVICE uint32_t largest(uint32_t bits) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      const uint32_t other = __shfl_xor_sync(kWholeWarp, bits, distance);
      bits = other > bits ? other : bits;
    }
    return bits;
  }

  static JK_DEVICE bool any(const float* tile, int /*count*/) {
    bool own = false;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) own = own || tile[k] != 0.0F;
    return __any_sync(kWholeWarp, own ? 1 : 0) != 0;
  }

  static JK_DEVICE float total(const float* sums) { return warp_sum(sums[0]); }

  // Other warps cover the latency.
  static JK_DEVICE void prefetch(const void* /*address*/, int64_t /*bytes*/) {}
};

}  // namespace jk::cuda

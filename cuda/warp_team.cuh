// One warp as a team: see core/tile.h. Lane i holds the elements i, i + 32, and so on.
#pragma once

#include "core/tile.h"
#include "launch.cuh"

namespace jk::cuda {

inline constexpr int kWarpsPerBlock = kThreads / kWarp;

inline int64_t blocks_for_warps(int64_t warps) {
  return (warps + kWarpsPerBlock - 1) / kWarpsPerBlock;
}

// `add_rows` loads kRowsInFlight rows before it adds any. A larger number sums a long run faster,
// but takes more registers.
template <int kRowsInFlight>
struct WarpTeam {
  using V = float;
  static constexpr int kVectors = kTileWidth / kWarp;
  static constexpr int kSums = 1;
  static constexpr bool kWaitsForEachRow = false;

  // A constant, so that the loops unroll and a tile stays in registers.
  static JK_DEVICE constexpr int vectors(int /*count*/) { return kVectors; }
  static JK_DEVICE int element(int k) { return k * kWarp + static_cast<int>(threadIdx.x % kWarp); }
  static JK_DEVICE bool leads() { return element(0) == 0; }
  static JK_DEVICE void sync() { __syncwarp(kWholeWarp); }

  template <class Visit>
  static JK_DEVICE void read(const void* data, Dtype dtype, int64_t index, int count, Visit visit) {
    uint32_t raw[kVectors];
    if (dtype == Dtype::kFloat32) {
      read_bits<uint32_t>(data, index, count, [&](int k, uint32_t bits) { raw[k] = bits; });
    } else {
      read_bits<uint16_t>(data, index, count, [&](int k, uint32_t bits) { raw[k] = bits; });
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k)
      visit(k, dtype == Dtype::kFloat32 ? bit_cast<float>(raw[k]) : widen(raw[k], dtype));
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

  template <class Visit>
  static JK_DEVICE void read_packed(const uint32_t* words, int count, Visit visit) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const uint32_t word = element(k) < count ? words[element(k) / kCodesPerWord] : 0U;
      visit(k, word >> (element(k) % kCodesPerWord * 4) & 15U);
    }
  }

  // Eight lanes put a word together, and the first of them writes it.
  template <class Value>
  static JK_DEVICE void write_packed(uint32_t* words, int count, Value value) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      uint32_t word = value(k) << (element(k) % kCodesPerWord * 4);
      for (int distance = 1; distance < kCodesPerWord; distance *= 2)
        word |= __shfl_xor_sync(kWholeWarp, word, distance);
      if (element(k) % kCodesPerWord == 0 && element(k) < count)
        words[element(k) / kCodesPerWord] = word;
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
    bool has_nonzero = false;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) has_nonzero = has_nonzero || tile[k] != 0.0F;
    return __any_sync(kWholeWarp, has_nonzero ? 1 : 0) != 0;
  }

  static JK_DEVICE float total(const float* sums) { return warp_sum(sums[0]); }

  // Each lane asks for one line of the cache.
  static JK_DEVICE void prefetch(const void* address, int64_t bytes) {
    const int offset = element(0) * 128;
    if (offset < bytes) prefetch_line(static_cast<const char*>(address) + offset);
  }

  // Each lane looks up one term, so 32 terms cost a single wait for memory. The warp then loads the
  // terms' rows, with one wait for every kRowsInFlight rows.
  template <class TermAt>
  static JK_DEVICE int32_t add_rows(float* sum, const Columns& rows, int count, int64_t begin,
                                    int64_t end, TermAt term_at) {
    int32_t added = 0;
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kWarp) {
      const Term lane_term =
          first + element(0) < end ? term_at(first + element(0)) : Term{-1, 0.0F};
      const unsigned present = __ballot_sync(kWholeWarp, lane_term.row >= 0 ? 1 : 0);
      added += __popc(present);
#pragma unroll 1
      for (int lane = 0; lane < kWarp && present >> lane != 0; lane += kRowsInFlight) {
        if (rows.stream.dtype == Dtype::kFloat32) {
          add_some<uint32_t>(sum, rows, count, lane_term, lane, present);
        } else {
          add_some<uint16_t>(sum, rows, count, lane_term, lane, present);
        }
      }
    }
    return added;
  }

  // The answer is usually near `begin`, so it looks at 32 neighbours first. Each later look cuts
  // what is left into 32 parts.
  template <class IsBefore>
  static JK_DEVICE int64_t search(int64_t begin, int64_t end, IsBefore is_before) {
#pragma unroll 1
    for (int64_t stride = 1; begin < end; stride = pieces(end - begin, kWarp)) {
      const int64_t probe = begin + (element(0) + 1) * stride - 1;
      const int before = __popc(__ballot_sync(kWholeWarp, probe < end && is_before(probe) ? 1 : 0));
      begin += before * stride;
      if (before < kWarp && begin + stride - 1 < end) end = begin + stride - 1;
    }
    return begin;
  }

 private:
  // Adds the terms that the kRowsInFlight lanes from `lane` on hold. `present` has a bit for each
  // lane whose term has a row.
  template <class Element>
  static JK_DEVICE void add_some(float* sum, const Columns& rows, int count, Term lane_term,
                                 int lane, unsigned present) {
    uint32_t raw[kRowsInFlight][kVectors];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int32_t row = __shfl_sync(kWholeWarp, lane_term.row, lane + i);
      read_bits<Element>(rows.stream.in, row * rows.stride + rows.first, row >= 0 ? count : 0,
                         [&](int k, uint32_t bits) { raw[i][k] = bits; });
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const float weight = __shfl_sync(kWholeWarp, lane_term.weight, lane + i);
      if ((present >> (lane + i) & 1U) == 0) continue;
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        sum[k] += weight * (sizeof(Element) == 4 ? bit_cast<float>(raw[i][k])
                                                 : widen(raw[i][k], rows.stream.dtype));
      }
    }
  }
};

}  // namespace jk::cuda

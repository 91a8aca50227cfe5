// One CPU thread as a team: see core/tile.h.
#pragma once

#include "access.h"
#include "core/tile.h"

namespace jk {
inline namespace JK_TARGET {
// Unnamed, so that no template instantiated for this team becomes a weak symbol.
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

struct CpuTeam {
  using V = Floats;
  static constexpr int kVectors = kTileWidth / kLanes;
  static constexpr int kSums = 32 / kLanes;

  static JK_INLINE int vectors(int count) { return (count + 31) / 32 * kSums; }
  static JK_INLINE bool leads() { return true; }

  // Calls visit(k, vector) on each vector of a tile's raw elements.
  template <class Vector, class Visit>
  static JK_INLINE void read_raw(const void* data, int64_t index, int count, Visit visit) {
    constexpr int64_t kBytes = sizeof(Vector) / kLanes;
    const char* from = static_cast<const char*>(data) + index * kBytes;
    const int whole = count / kLanes;
    for (int k = 0; k < whole; ++k) visit(k, load<Vector>(from + k * sizeof(Vector)));
    for (int k = whole; k < vectors(count); ++k) {
      visit(k, k == whole ? load_first<Vector>(from + k * sizeof(Vector), count % kLanes * kBytes)
                          : Vector{});
    }
  }

  template <class Value>
  static JK_INLINE void write_raw(void* data, int64_t index, int count, Value value) {
    using Vector = decltype(value(0));
    constexpr int64_t kBytes = sizeof(Vector) / kLanes;
    char* to = static_cast<char*>(data) + index * kBytes;
    const int whole = count / kLanes;
    for (int k = 0; k < whole; ++k) store(to + k * sizeof(Vector), value(k));
    if (count % kLanes > 0)
      store_first(to + whole * sizeof(Vector), value(whole), count % kLanes * kBytes);
  }

  template <class Visit>
  static JK_INLINE void read(const void* data, Dtype dtype, int64_t index, int count, Visit visit) {
    if (dtype == Dtype::kFloat32) {
      read_raw<Floats>(data, index, count, visit);
    } else if (dtype == Dtype::kFloat16) {
      read_raw<Halves>(data, index, count, [&](int k, Halves x) { visit(k, widen_float16(x)); });
    } else {
      read_raw<Halves>(data, index, count,
                       [&](int k, Halves x) { visit(k, bit_cast<Floats>(widen(x) << 16)); });
    }
  }

  template <class Value>
  static JK_INLINE void write(void* data, Dtype dtype, int64_t index, int count, Value value) {
    if (dtype == Dtype::kFloat32) {
      write_raw(data, index, count, value);
    } else if (dtype == Dtype::kFloat16) {
      write_raw(data, index, count, [&](int k) { return narrow_float16(value(k)); });
    } else {
      write_raw(data, index, count,
                [&](int k) { return narrow(nearest_bfloat16(value(k)) >> 16); });
    }
  }

  static JK_INLINE bool any(const V* tile, int count) {
    if (tile[0][0] != 0.0F) return true;  // Nearly always.
    Bits seen{};
    for (int k = 0; k < vectors(count); ++k) seen |= bits_of(tile[k]);
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= seen[lane];
    return (bits & ~kSignBit) != 0;
  }

  // In the order of a warp's shuffles: each sum is paired with the one half way along.
  static JK_INLINE float total(const V* sums) {
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[8];
    memcpy(quads, sums, sizeof quads);
    const Quad quad = ((quads[0] + quads[4]) + (quads[2] + quads[6])) +
                      ((quads[1] + quads[5]) + (quads[3] + quads[7]));
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
  }

  static JK_INLINE void prefetch(const void* address, int64_t bytes) {
    const auto first = reinterpret_cast<intptr_t>(address);
    for (intptr_t line = first & -kCacheLine; line < first + bytes; line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, kIntoL2);
    }
  }
};

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

// One CPU thread as a team: see core/tile.h.
#pragma once

#include <type_traits>

#include "core/tile.h"
#include "cpu/kernels/access.h"

namespace jk {
inline namespace JK_TARGET {
// Unnamed, so that no template instantiated for this team becomes a weak symbol.
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

inline constexpr int kAnyWidth = 0;

// With a kWidth other than kAnyWidth, every tile is assumed to have exactly that many elements. The
// loops over a tile then unroll, and the tile can stay in registers.
template <int kWidth>
struct ThreadTeam {
  using V = Floats;
  static constexpr bool kFull = kWidth != kAnyWidth;
  static constexpr int kVectors = (kFull ? kWidth : kTileWidth) / kLanes;
  static constexpr int kSums = 32 / kLanes;
  static constexpr bool kWaitsForEachRow = true;

  static JK_INLINE int vectors(int count) { return kFull ? kVectors : (count + 31) / 32 * kSums; }
  static JK_INLINE bool leads() { return true; }
  static JK_INLINE void sync() {}

  // Calls visit(k, vector) on each vector of a tile's raw elements.
  template <class Vector, class Visit>
  static JK_INLINE void read_raw(const void* data, int64_t index, int count, Visit visit) {
    constexpr int64_t kBytes = sizeof(Vector) / kLanes;
    const char* from = static_cast<const char*>(data) + index * kBytes;
    const int whole = kFull ? kVectors : count / kLanes;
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
    const int whole = kFull ? kVectors : count / kLanes;
    for (int k = 0; k < whole; ++k) store(to + k * sizeof(Vector), value(k));
    if (!kFull && count % kLanes > 0)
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

  template <class Element, class Visit>
  static JK_INLINE void read_bits(const void* data, int64_t index, int count, Visit visit) {
    using Vector = std::conditional_t<sizeof(Element) == 1, Bytes, Halves>;
    read_raw<Vector>(data, index, count, [&](int k, Vector x) { visit(k, widen(x)); });
  }

  template <class Element, class Value>
  static JK_INLINE void write_bits(void* data, int64_t index, int count, Value value) {
    if constexpr (sizeof(Element) == 1) {
      write_raw(data, index, count, [&](int k) { return narrow_to_bytes(value(k)); });
    } else {
      write_raw(data, index, count, [&](int k) { return narrow(value(k)); });
    }
  }

  template <class Visit>
  static JK_INLINE void read_packed(const uint32_t* words, int count, Visit visit) {
    for (int k = 0; k < vectors(count); ++k) {
      const auto word = [&](int lane) {
        const int element = k * kLanes + lane;
        return splat<Bits>(kFull || element < count ? words[element / kCodesPerWord] : 0U);
      };
      const Bits lane_words =
          kLanes > kCodesPerWord ? (places(0) < 8U ? word(0) : word(8)) : word(0);
      visit(k, lane_words >> (places(k) % 8U * 4U) & 15U);
    }
  }

  template <class Value>
  static JK_INLINE void write_packed(uint32_t* words, int count, Value value) {
    Nibbles all[kVectors];
    for (int k = 0; k < vectors(count); ++k) {
      all[k] = narrow_to_nibbles(value(k));
      if (kFull) store(reinterpret_cast<Nibbles*>(words) + k, all[k]);
    }
    if (!kFull) memcpy(words, all, sizeof *words * ((count + kCodesPerWord - 1) / kCodesPerWord));
  }

  static JK_INLINE Bits places(int k) {
    static constexpr uint32_t kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Bits>(kPlaces) + static_cast<uint32_t>(k * kLanes);
  }

  static JK_INLINE uint32_t largest(Bits bits) {
    using Quad = uint32_t __attribute__((vector_size(16)));
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    Quad quads[kLanes / 4];
    store(quads, bits);
    Quad quad = quads[0];
    for (const Quad other : quads) quad = larger(quad, other);
    quad = larger(quad, Quad{quad[2], quad[3], quad[0], quad[1]});
    return larger(quad, Quad{quad[1], quad[0], quad[3], quad[2]})[0];
  }

  static JK_INLINE bool any(const V* tile, int count) {
    if (tile[0][0] != 0.0F) return true;  // Nearly always.
    Bits seen{};
    for (int k = 0; k < vectors(count); ++k) seen |= bits_of(tile[k]);
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= seen[lane];
    return (bits & ~kSignBit) != 0;
  }

  // Adds the 32 sums in the order of a CUDA warp's shuffles, so that both give the same bits: sum i
  // is added to sum i + 16, then to i + 8, and so on.
  static JK_INLINE float total(const V* sums) {
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[8];
    memcpy(quads, sums, sizeof quads);
    const Quad quad = ((quads[0] + quads[4]) + (quads[2] + quads[6])) +
                      ((quads[1] + quads[5]) + (quads[3] + quads[7]));
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
  }

  template <class TermAt>
  static JK_INLINE int32_t add_rows(V* sum, const Columns& rows, int count, int64_t begin,
                                    int64_t end, TermAt term_at) {
    int32_t added = 0;
    for (int64_t i = begin; i < end; ++i) {
      const Term term = term_at(i);
      if (term.row < 0) continue;
      ++added;
      read(rows.stream.in, rows.stream.dtype, term.row * rows.stride + rows.first, count,
           [&](int k, V value) { sum[k] += term.weight * value; });
    }
    return added;
  }

  // The answer is usually `begin` or the one after, so it looks in strides that double.
  template <class IsBefore>
  static JK_INLINE int64_t search(int64_t begin, int64_t end, IsBefore is_before) {
    int64_t stride = 1;
    for (; stride <= end - begin && is_before(begin + stride - 1); stride *= 2) begin += stride;
    for (stride /= 2; stride > 0; stride /= 2) {
      if (stride <= end - begin && is_before(begin + stride - 1)) begin += stride;
    }
    return begin;
  }

  static JK_INLINE void prefetch(const void* address, int64_t bytes) {
    const auto first = reinterpret_cast<intptr_t>(address);
    for (intptr_t line = first & -kCacheLine; line < first + bytes; line += kCacheLine) {
      prefetch_line(line);
    }
  }
};

using CpuTeam = ThreadTeam<kAnyWidth>;
using FullTeam = ThreadTeam<kTileWidth>;

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

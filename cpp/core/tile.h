// A tile: up to kTileWidth neighbouring elements, widened to float32.
//
// Code on tiles is written once, for a `Team`: one CPU thread (cpu_team.h) or one CUDA warp
// (cuda/warp_team.cuh). A team holds a tile as `V values[kVectors]`, and offers:
//
//   vectors(count)                     how many of those values a tile of `count` elements takes
//   read(data, dtype, index, count, visit)   calls visit(k, value), with zeros past `count`
//   write(data, dtype, index, count, value)  stores each value(k), rounded to nearest
//   any(tile, count)                   whether any element is other than zero
//   kSums, total(sums)                 32 partial sums, and their total in one fixed order
//   read_bits<Element>, write_bits<Element>  the same for 8- and 16-bit integers, unsigned
//   read_packed, write_packed          the same for 4-bit codes, from the tile's first word
//   places(k)                          the place in the tile of each lane of value k
//   largest(bits)                      the largest of all lanes
//   leads()                            true for just one member of the team
//   sync()                             orders the members' reads before a write of the same memory
//
// The sparse kernels also need:
//
//   prefetch(address, bytes)
//   add_rows(sum, rows, count, begin, end, term)  adds each term(i) in order, and counts them
//   kWaitsForEachRow                   whether add_rows needs its caller to prefetch
//   search(begin, end, is_before)      the first i of which is_before(i) is false, or `end`
#pragma once

#include "core/lanes.h"
#include "core/leaf.h"

namespace jk {
inline namespace JK_TARGET {

template <class Team>
using Tile = typename Team::V[Team::kVectors];

// The columns of a matrix that one tile covers. In row r they start at `r * stride + first`.
struct Columns {
  Stream stream;
  int64_t stride, first;
};

// A row of `Columns` times a weight.
struct Term {
  int32_t row;  // Or -1 for nothing.
  float weight;
};

JK_INLINE bool is_set(const bool* flag) { return flag != nullptr && *flag; }

// Converts a norm to float32. A finite norm that is too large becomes the largest float32 and not
// infinity, so that a norm is finite exactly if every element is.
JK_INLINE float saturated(double norm) {
  return static_cast<float>(norm > 0x1.FFFFFEp127 && norm < 0x1p1023 ? 0x1.FFFFFEp127 : norm);
}

JK_ANYWHERE bool is_packed(Dtype dtype) { return dtype == Dtype::kInt4 || dtype == Dtype::kUint4; }

// The size in bytes of one element, or for packed codes that of one word.
JK_ANYWHERE int64_t byte_width(Dtype dtype) {
  if (dtype == Dtype::kFloat32 || is_packed(dtype)) return 4;
  return dtype == Dtype::kInt8 || dtype == Dtype::kUint8 ? 1 : 2;
}

// Counts the groups of kGroup elements before `index`, which must be the end of a group. Each row
// of `width` elements starts a new group, so a row's last group may be short. For example, a row of
// 200 has two groups of at most 128, and four of them lie before the index 400.
template <int kGroup>
JK_ANYWHERE int64_t groups_before(int64_t index, int64_t width) {
  if (width % kGroup == 0) return index / kGroup;  // Spares a slow division.
  return index / width * (width / kGroup + 1) + (index % width + kGroup - 1) / kGroup;
}

// The offset in bytes of the element `index`, in an array whose rows have `width` elements.
JK_ANYWHERE int64_t bytes_before(Dtype dtype, int64_t index, int64_t width) {
  return byte_width(dtype) *
         (is_packed(dtype) ? groups_before<kCodesPerWord>(index, width) : index);
}

// How many elements of a row's first block belong to other devices. For example, a shard that
// starts at column 200 has a shift of 72, since its first block starts at column 128.
JK_INLINE int shift_of(const Leaf& leaf) {
  return leaf.sharing == Sharing::kNone ? 0 : static_cast<int>(leaf.key[2] % kTileWidth);
}

// The most blocks that a row can touch, whatever its shift. The next function gives the number of
// words that are set aside for a row's packed codes.
JK_ANYWHERE int64_t blocks_in_row(const Leaf& leaf) {
  const int most_shift = leaf.sharing == Sharing::kNone ? 0 : kTileWidth - 1;
  return (leaf.width + most_shift + kTileWidth - 1) / kTileWidth;
}

JK_ANYWHERE int64_t words_in_row(const Leaf& leaf) {
  const int spare = leaf.sharing == Sharing::kNone ? 1 : 2;
  return leaf.width / kCodesPerWord + (leaf.width % kCodesPerWord == 0 ? 0 : spare);
}

// The elements of a row of `width` that are in the tile at `column`.
JK_INLINE int tile_count(int64_t width, int64_t column) {
  return static_cast<int>(width - column < kTileWidth ? width - column : kTileWidth);
}

struct Span {
  int64_t column;
  int count;  // Not positive if the block is past the row's end.
};

// The columns of a row that lie in its block number `block`, counted from 0. The first block is
// short by `shift` elements (see `shift_of`).
JK_INLINE Span span_of(int64_t block, int64_t width, int shift) {
  const int count = tile_count(width + shift, block * kTileWidth);
  return block == 0 ? Span{0, count - shift} : Span{block * kTileWidth - shift, count};
}

// Whether this pass has work to do in the span. The pass that only finds scales skips whole blocks:
// a block can be shared with another device only if this device has just a part of it.
JK_INLINE bool is_visited(const Leaf& leaf, Span span) {
  return span.count > 0 && (leaf.sharing != Sharing::kFindsScales || span.count < kTileWidth);
}

template <class Team>
JK_INLINE void clear(Tile<Team>& tile, int count) {
  JK_UNROLL
  for (int k = 0; k < Team::vectors(count); ++k) tile[k] = typename Team::V{};
}

template <class Team>
JK_INLINE void read_tile(Tile<Team>& tile, const Stream& stream, int64_t index, int count) {
  if (stream.in == nullptr) {
    clear<Team>(tile, count);
  } else {
    Team::read(stream.in, stream.dtype, index, count, [&](int k, auto value) { tile[k] = value; });
  }
}

template <class Team>
JK_INLINE void write_tile(const Tile<Team>& tile, const Stream& stream, int64_t index, int count) {
  if (stream.out != nullptr)
    Team::write(stream.out, stream.dtype, index, count, [&](int k) { return tile[k]; });
}

}  // namespace JK_TARGET
}  // namespace jk

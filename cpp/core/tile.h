// Steps a tile: up to kTileWidth neighbouring elements, widened to float32.
//
// Code on tiles is written once, for a `Team`: one CPU thread (cpu_team.h) or one CUDA warp
// (cuda/warp_team.cuh). A team holds a tile as `V values[kVectors]`, and offers:
//
//   vectors(count)                     how many of those values a tile of `count` elements takes
//   read(data, dtype, index, count, visit)   calls visit(k, value), with zeros past `count`
//   write(data, dtype, index, count, value)  stores each value(k), rounded to nearest
//   any(tile, count)                   whether any element is other than zero
//   kSums, total(sums)                 32 partial sums, and their total in one fixed order
//   leads()                            true for just one member of the team
//   prefetch(address, bytes)
#pragma once

#include "core/leaf.h"
#include "core/rules.h"

namespace jk {
inline namespace JK_TARGET {

inline constexpr int kTileWidth = 128;

template <class Team>
using Tile = typename Team::V[Team::kVectors];

JK_INLINE int64_t byte_width(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// The elements of a row of `width` that are in the tile at `column`.
JK_INLINE int tile_count(int64_t width, int64_t column) {
  return static_cast<int>(width - column < kTileWidth ? width - column : kTileWidth);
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

// Adds `update` to the parameters `p`, and writes whichever of the two the leaf asks for.
template <class Team>
JK_INLINE void apply_tile(const DenseLeaf& leaf, int64_t index, int count, Tile<Team>& p,
                          const Tile<Team>& update) {
  JK_UNROLL
  for (int k = 0; k < Team::vectors(count); ++k) p[k] += update[k];
  write_tile<Team>(p, leaf.param, index, count);
  write_tile<Team>(update, leaf.update, index, count);
}

// `g` is the gradient, scaled already. It is overwritten.
template <class Team, class Rule>
JK_INLINE void step_tile(const Rule& rule, const DenseLeaf& leaf, int64_t index, int count,
                         Tile<Team>& g) {
  Tile<Team> p;
  Tile<Team> state[kMaxSlots];
  read_tile<Team>(p, leaf.param, index, count);
  JK_UNROLL
  for (int slot = 0; slot < Rule::kSlots; ++slot)
    read_tile<Team>(state[slot], leaf.state[slot], index, count);
  JK_UNROLL
  for (int k = 0; k < Team::vectors(count); ++k) {
    typename Team::V own[kMaxSlots];
    for (int slot = 0; slot < Rule::kSlots; ++slot) own[slot] = state[slot][k];
    g[k] = rule.step(g[k], p[k], own);
    for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot][k] = own[slot];
  }
  JK_UNROLL
  for (int slot = 0; slot < Rule::kSlots; ++slot)
    write_tile<Team>(state[slot], leaf.state[slot], index, count);
  apply_tile<Team>(leaf, index, count, p, g);
}

}  // namespace JK_TARGET
}  // namespace jk

// One optimizer step on the whole tiles of leaves that have one format (core/formats.h). The source
// is the same as for any other leaf. But the format is known while compiling, so no branches
// remain, and a thread has all its loads in flight before it computes.
#pragma once

#include "core/formats.h"
#include "core/storage.h"
#include "half_warp_team.cuh"

namespace jk::cuda {

using FixedBatch = Batch<Leaf, 64>;

// A leaf's size must be a multiple of this, so that both halves of a warp have a whole tile.
inline constexpr int64_t kWarpTiles = int64_t{2} * kTileWidth;

// A block loops `block_turns` times, and steps one span in each turn. tests/gpu/tune.cu times other
// numbers of turns and of resident blocks.
template <class Rule, class Format, int kResident>
__global__ void __launch_bounds__(kThreads, kResident)
    fixed_kernel(const __grid_constant__ FixedBatch batch, int block_turns) {
  // With float32 state, a lane takes two runs of four elements. Eight neighbours would need two
  // accesses, each of which uses only half of a memory sector.
  using Team = HalfWarpTeam<true, Format::kState == Dtype::kFloat32 ? 4 : kGroup>;
  const int index = batch.leaf_of(blockIdx.x);
  Leaf leaf = batch.leaves[index];
  if (is_set(leaf.skip)) return;
  uint32_t key[2];
  Format::template assume<Rule::kSlots>(leaf, key);
  // These are copies, which no store can change, so they are read once and not in every turn.
  const float factor = leaf.scalars[0];
  const Rule rule = *reinterpret_cast<const Rule*>(leaf.scalars + 1);

  constexpr int kStride = kSpan;
  const int block_size = block_turns * kStride;
  int64_t start = (blockIdx.x - batch.first_chunk[index]) * block_size +
                  int64_t{threadIdx.x / Team::kMembers} * kTileWidth;
  const int64_t left = leaf.size - start;
  int turns = left < block_size ? (static_cast<int>(left) + kStride - 1) / kStride : block_turns;
#pragma unroll 1
  for (; turns > 0; --turns, start += kSpan) {
    __builtin_assume(start >= 0);
    if constexpr (Format::kPrecise) {
      step_dense_tile<Team, PreciseTile>(rule, factor, leaf, start, kTileWidth);
    } else {
      step_dense_tile<Team, PlainTile>(rule, factor, leaf, start, kTileWidth);
    }
  }
}

// Chooses how many turns a block takes. A block searches for its leaf only once, so more turns make
// that cheaper. But they also mean fewer blocks, and a GPU needs several thousand to be full.
inline int turns_for(const std::vector<Leaf>& leaves) {
  constexpr int64_t kMostTurns = 8;  // As in tests/native/count_instructions.py.
  constexpr int64_t kEnoughBlocks = 4096;
  int64_t spans = 0;
  for (const Leaf& leaf : leaves) spans += pieces(leaf.size, kSpan);
  return static_cast<int>(std::clamp<int64_t>(spans / kEnoughBlocks, 1, kMostTurns));
}

// The leaves must fit the format. Four resident blocks leave a thread 64 registers.
template <class Rule, class Format, int kResident = 4>
void launch_fixed(cudaStream_t stream, const std::vector<Leaf>& leaves, int turns) {
  const auto place = [&](const Leaf& leaf) {
    return Placement{pieces(leaf.size, turns * kSpan), Grouping::kAdjacent};
  };
  for_each_batch<FixedBatch>(leaves, place, [&](const FixedBatch& batch) {
    launch(fixed_kernel<Rule, Format, kResident>, batch.chunks, stream, batch, turns);
  });
}

}  // namespace jk::cuda

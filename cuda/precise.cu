// One optimizer step on dense leaves in any low-precision mode: half a warp for each tile.
#include <array>

#include "core/storage.h"
#include "half_warp_team.cuh"
#include "kernels.h"

namespace jk::cuda {
namespace {

using Team = HalfWarpTeam<false>;
using PreciseBatch = Batch<Leaf, 64>;

constexpr int kTilesPerBlock = kThreads / Team::kMembers;

// The step reads one stream after another, since each read branches on a dtype. Prefetching all
// of them first lets their waits for memory overlap.
JK_DEVICE void prefetch(const Leaf& leaf, int64_t index) {
  const auto ask = [&](const Stream& stream) {
    if (stream.in != nullptr)
      prefetch_line(static_cast<const char*>(stream.in) +
                    bytes_before(stream.dtype, index, leaf.width));
  };
  ask(leaf.param);
  ask(leaf.remainder);
#pragma unroll
  for (const Stream& slot : leaf.state) ask(slot);
}

// A rule with two or more slots needs more registers here than kResidentBlocks would allow a
// thread, because this kernel handles every format.
template <class Rule>
__global__ void __launch_bounds__(kThreads, Rule::kSlots > 1 ? 2 : kResidentBlocks)
    precise_kernel(const __grid_constant__ PreciseBatch batch) {
  const int index = batch.leaf_of(blockIdx.x);
  const Leaf& leaf = batch.leaves[index];
  const int64_t tile =
      (blockIdx.x - batch.first_chunk[index]) * kTilesPerBlock + threadIdx.x / Team::kMembers;
  int64_t start = tile * kTileWidth;
  int count = tile_count(leaf.size, start);
  if (leaf.sharing != Sharing::kNone || (leaf.width != leaf.size && leaf.width % kTileWidth != 0)) {
    const int64_t blocks = blocks_in_row(leaf);
    const Span span = span_of(tile % blocks, leaf.width, shift_of(leaf));
    if (!is_visited(leaf, span)) return;
    start = tile / blocks * leaf.width + span.column;
    count = span.count;
  }
  if (start >= leaf.size || is_set(leaf.skip)) return;
  if (Team::element(0) < count) prefetch(leaf, start + Team::element(0));
  const Rule rule = *reinterpret_cast<const Rule*>(leaf.scalars + 1);
  step_dense_tile<Team, PreciseTile>(rule, leaf.scalars[0], leaf, start, count);
}

template <class... Rules>
auto kernels_of(RuleList<Rules...> /*rules*/) {
  return std::array<void (*)(PreciseBatch), sizeof...(Rules)>{precise_kernel<Rules>...};
}

Placement place(const Leaf& leaf) {
  return {pieces(leaf.size / leaf.width * blocks_in_row(leaf), kTilesPerBlock),
          Grouping::kUnaligned};
}

}  // namespace

void enqueue_precise(cudaStream_t stream, int rule, const std::vector<Leaf>& leaves) {
  const auto kernel = kernels_of(DenseRules{}).at(rule);
  for_each_batch<PreciseBatch>(leaves, place, [&](const PreciseBatch& batch) {
    launch(kernel, batch.chunks, stream, batch);
  });
}

}  // namespace jk::cuda

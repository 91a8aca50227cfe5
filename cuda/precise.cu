// One optimizer step on dense leaves in the low-precision modes: a warp for each tile.
#include <array>

#include "core/storage.h"
#include "kernels.h"
#include "warp_team.cuh"

namespace jk::cuda {
namespace {

using PreciseBatch = Batch<Leaf, 64>;

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    precise_kernel(const __grid_constant__ PreciseBatch batch) {
  const int index = batch.leaf_of(blockIdx.x);
  const Leaf& leaf = batch.leaves[index];
  const int64_t tile = warp_index() - batch.first_chunk[index] * kWarpsPerBlock;
  const int64_t tiles_in_row = pieces(leaf.width, kTileWidth);
  const int64_t column = tile % tiles_in_row * kTileWidth;
  const int64_t start = tile / tiles_in_row * leaf.width + column;
  if (start >= leaf.size || is_set(leaf.skip)) return;
  const Rule rule = *reinterpret_cast<const Rule*>(leaf.scalars + 1);
  step_dense_tile<WarpTeam, PreciseTile>(rule, leaf.scalars[0], leaf, start,
                                         tile_count(leaf.width, column));
}

template <class... Rules>
auto kernels_of(RuleList<Rules...> /*rules*/) {
  return std::array<void (*)(PreciseBatch), sizeof...(Rules)>{precise_kernel<Rules>...};
}

Placement place(const Leaf& leaf) {
  return {blocks_for_warps(leaf.size / leaf.width * pieces(leaf.width, kTileWidth)),
          Layout::kUnaligned};
}

}  // namespace

void enqueue_precise(cudaStream_t stream, int rule, const std::vector<Leaf>& leaves) {
  const auto kernel = kernels_of(DenseRules{}).at(rule);
  for_each_batch<PreciseBatch>(leaves, place, [&](const PreciseBatch& batch) {
    launch(kernel, batch.chunks, stream, batch);
  });
}

}  // namespace jk::cuda

// The kernels for embedding tables: a warp for each bag, segment, run or row.
#include <array>

#include "core/bags.h"
#include "core/rows.h"
#include "kernels.h"
#include "norm.cuh"
#include "warp_team.cuh"

namespace jk::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bag_kernel(const __grid_constant__ BagCall call) {
  if (warp_index() < call.bags.count) sum_bag<WarpTeam>(call, warp_index());
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    segment_kernel(const __grid_constant__ SortedRows rows) {
  if (warp_index() < rows.entries / kSegment) sum_segment<WarpTeam>(rows, warp_index());
}

JK_DEVICE Run run_at(const SortedRows& s, int64_t row, int64_t entry) {
  return {row, entry, end_of_run(s, row, entry)};
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    row_squares_kernel(const __grid_constant__ SortedRows s, double* partials) {
  double sum = 0;
  for (int64_t entry = warp_index(); entry < s.entries;
       entry += int64_t{gridDim.x} * kWarpsPerBlock) {
    if (!starts_run(s, entry)) continue;
    const Run run = run_at(s, s.rows[entry], entry);
    for (int64_t column = 0; column < s.width; column += kTileWidth) {
      Tile<WarpTeam> tile;
      merge<WarpTeam>(tile, s, run, column, 1.0F);
#pragma unroll
      for (const float value : tile) sum = add_square(sum, value);
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] += sum;
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks - 1)
    sparse_kernel(const __grid_constant__ SparseCall call) {
  if (is_set(call.leaf.skip)) return;
  const SortedRows& s = call.gradient;
  const int64_t index = warp_index();
  if (call.every_row ? index >= s.table_rows : index >= s.entries || !starts_run(s, index)) return;
  const Run run = call.every_row ? run_at(s, index, first_entry_from(s, index))
                                 : run_at(s, s.rows[index], index);
  const Rule rule = *reinterpret_cast<const Rule*>(call.leaf.scalars + 1);
  // PreciseTile is right for a plain leaf too, and a second copy of each kernel would double the
  // build's time.
  step_row<WarpTeam, PreciseTile>(rule, call.leaf.scalars[0], call, run);
}

template <class... Rules>
auto kernels_of(RuleList<Rules...> /*rules*/) {
  return std::array<void (*)(SparseCall), sizeof...(Rules)>{sparse_kernel<Rules>...};
}

void enqueue_segments(cudaStream_t stream, const SortedRows& rows) {
  launch(segment_kernel, blocks_for_warps(rows.entries / kSegment), stream, rows);
}

}  // namespace

void enqueue_bags(cudaStream_t stream, const BagCall& call) {
  launch(bag_kernel, blocks_for_warps(call.bags.count), stream, call);
}

void enqueue_sparse_norm(cudaStream_t stream, const SortedRows& rows, double* partials,
                         float* norm) {
  enqueue_segments(stream, rows);
  begin_norm(stream, partials);
  launch(row_squares_kernel, std::min<int64_t>(blocks_for_warps(rows.entries), kNormPartials),
         stream, rows, partials);
  finish_norm(stream, partials, norm);
}

void enqueue_sparse(cudaStream_t stream, const SparseCall& call) {
  enqueue_segments(stream, call.gradient);
  const int64_t warps = call.every_row ? call.gradient.table_rows : call.gradient.entries;
  launch(kernels_of(SparseRules{}).at(call.rule), blocks_for_warps(warps), stream, call);
}

}  // namespace jk::cuda

// The kernels for embedding tables: a warp for each bag, segment, run or row.
#include <array>

#include "core/bags.h"
#include "core/rows.h"
#include "kernels.h"
#include "norm.cuh"
#include "warp_team.cuh"

namespace jk::cuda {
namespace {

// Summing a bag or a segment reads many rows, and those kernels have registers to spare, so their
// team keeps more rows in flight. Most runs have only one entry, so a step's team keeps fewer.
using SummingTeam = WarpTeam<8>;
using SteppingTeam = WarpTeam<4>;

// Each batch holds as many features or tables as fit in a kernel's arguments.
using BagBatch = Batch<BagCall, 208>;
using GradientBatch = Batch<SortedRows, 256>;
using StepBatch = Batch<SparseCall, 50>;

// The index of this warp among all the warps of its feature or table. `block` counts from that
// feature's or table's first block.
JK_DEVICE int64_t warp_in(int64_t block) { return block * kWarpsPerBlock + threadIdx.x / kWarp; }

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bag_kernel(const __grid_constant__ BagBatch batch) {
  const auto [call, block] = share_of(batch, blockIdx.x);
  if (warp_in(block) < call.bags.count) sum_bag<SummingTeam>(call, warp_in(block));
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    segment_kernel(const __grid_constant__ GradientBatch batch) {
  const auto [rows, block] = share_of(batch, blockIdx.x);
  if (warp_in(block) < rows.entries / kSegment) sum_segment<SummingTeam>(rows, warp_in(block));
}

JK_DEVICE Run run_at(const SortedRows& s, int64_t row, int64_t entry) {
  return {row, entry, end_of_run<SteppingTeam>(s, row, entry)};
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    row_squares_kernel(const __grid_constant__ GradientBatch batch, double* partials) {
  double sum = 0;
  for (int64_t chunk = blockIdx.x; chunk < batch.chunks; chunk += gridDim.x) {
    const auto [s, block] = share_of(batch, chunk);
    const int64_t entry = warp_in(block);
    if (entry >= s.entries || !starts_run(s, entry)) continue;
    const Run run = run_at(s, s.rows[entry], entry);
    for (int64_t column = 0; column < s.width; column += kTileWidth) {
      Tile<SteppingTeam> tile;
      merge<SteppingTeam>(tile, s, run, {column, tile_count(s.width, column)}, 1.0F);
#pragma unroll
      for (const float value : tile) sum = add_square(sum, value);
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] += sum;
}

template <class Rule, bool kPrecise>
__global__ void __launch_bounds__(kThreads, kPrecise ? 2 : kResidentBlocks)
    sparse_kernel(const __grid_constant__ StepBatch batch) {
  const auto [call, block] = share_of(batch, blockIdx.x);
  if (is_set(call.leaf.skip)) return;
  const SortedRows& s = call.gradient;
  const int64_t index = warp_in(block);
  if (call.every_row ? index >= s.table_rows : index >= s.entries || !starts_run(s, index)) return;
  const int64_t row = call.every_row ? index : s.rows[index];
  // Prefetch the stored row now, so that it arrives while the gradient is merged.
  prefetch_stored_row<SteppingTeam, Rule>(call, row);
  const Run run = run_at(s, row, call.every_row ? first_entry_from<SteppingTeam>(s, row) : index);
  const Rule& rule = *reinterpret_cast<const Rule*>(call.leaf.scalars + 1);
  if constexpr (kPrecise) {
    step_row<SteppingTeam, PreciseTile>(rule, call.leaf.scalars[0], call, run);
  } else {
    step_row<SteppingTeam, PlainTile>(rule, call.leaf.scalars[0], call, run);
  }
}

// PreciseTile is right for a plain leaf too, and each kernel lengthens the build. So a separate
// kernel for plain leaves exists only for the rules that do little but wait for one row. It needs
// fewer registers, so more warps can wait at once.
template <class Rule>
constexpr bool kHasPlainKernel = kIsRowwise<Rule> || Rule::kSlots == 0;

template <class... Rules>
auto kernel_for(int rule, bool precise, RuleList<Rules...> /*rules*/) {
  using Kernels = std::array<void (*)(StepBatch), sizeof...(Rules)>;
  return (precise ? Kernels{sparse_kernel<Rules, true>...}
                  : Kernels{sparse_kernel<Rules, !kHasPlainKernel<Rules>>...})
      .at(rule);
}

void enqueue_segments(cudaStream_t stream, const std::vector<SortedRows>& gradients) {
  const auto blocks = [](const SortedRows& s) { return blocks_for_warps(s.entries / kSegment); };
  launch_batches(segment_kernel, gradients, blocks, stream);
}

}  // namespace

void enqueue_bags(cudaStream_t stream, const std::vector<BagCall>& calls) {
  const auto blocks = [](const BagCall& call) { return blocks_for_warps(call.bags.count); };
  launch_batches(bag_kernel, calls, blocks, stream);
}

void enqueue_sparse_norm(cudaStream_t stream, const std::vector<SortedRows>& gradients,
                         double* partials, float* norm) {
  enqueue_segments(stream, gradients);
  begin_norm(stream, partials);
  const auto place = [](const SortedRows& s) {
    return Placement{blocks_for_warps(s.entries), Grouping::kUnaligned};
  };
  for_each_batch<GradientBatch>(gradients, place, [&](const GradientBatch& batch) {
    launch(row_squares_kernel, std::min<int64_t>(batch.chunks, kNormPartials), stream, batch,
           partials);
  });
  finish_norm(stream, partials, norm);
}

void enqueue_sparse(cudaStream_t stream, const std::vector<SparseCall>& calls) {
  std::vector<SortedRows> gradients;
  std::array<std::vector<SparseCall>, 2> plain_and_precise;
  for (const SparseCall& call : calls) {
    gradients.push_back(call.gradient);
    plain_and_precise[call.leaf.precise ? 1 : 0].push_back(call);
  }
  enqueue_segments(stream, gradients);
  const auto blocks = [](const SparseCall& call) {
    return blocks_for_warps(call.every_row ? call.gradient.table_rows : call.gradient.entries);
  };
  for (const std::vector<SparseCall>& same_kind : plain_and_precise) {
    if (!same_kind.empty())
      launch_batches(kernel_for(same_kind[0].rule, same_kind[0].leaf.precise, SparseRules{}),
                     same_kind, blocks, stream);
  }
}

}  // namespace jk::cuda

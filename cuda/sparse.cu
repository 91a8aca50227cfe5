// The kernels for embedding tables: a warp for each bag, segment, run or row.
#include <array>

#include "core/bags.h"
#include "core/rows.h"
#include "kernels.h"
#include "norm.cuh"
#include "warp_team.cuh"

namespace jk::cuda {
namespace {

// A bag or a segment is many rows, and its kernel has registers to spare. Most runs are one row.
using SummingTeam = WarpTeam<8>;
using SteppingTeam = WarpTeam<4>;

// A thread for each position.
__global__ void __launch_bounds__(kThreads)
    entries_kernel(const __grid_constant__ Bags bags, int64_t table_rows, int32_t* rows,
                   int32_t* sources) {
  const int64_t position = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (position >= bags.positions) return;
  const auto holds = [&](int64_t bag) {
    return bags.starts[bag] <= position && position < bags.ends[bag];
  };
  // The first guess is right if all bags are of one size.
  int64_t bag = position * bags.count / bags.positions;
  if (!holds(bag)) {
    bag = 0;
    for (int64_t high = bags.count - 1; bag < high;) {
      const int64_t middle = (bag + high) / 2;
      if (bags.ends[middle] <= position) {
        bag = middle + 1;
      } else {
        high = middle;
      }
    }
  }
  const int64_t id = id_at(bags, position);
  rows[position] = static_cast<int32_t>(holds(bag) && is_below(id, table_rows) ? id : table_rows);
  sources[position] = static_cast<int32_t>(bag);
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bag_kernel(const __grid_constant__ BagCall call) {
  if (warp_index() < call.bags.count) sum_bag<SummingTeam>(call, warp_index());
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    segment_kernel(const __grid_constant__ SortedRows rows) {
  if (warp_index() < rows.entries / kSegment) sum_segment<SummingTeam>(rows, warp_index());
}

JK_DEVICE Run run_at(const SortedRows& s, int64_t row, int64_t entry) {
  return {row, entry, end_of_run<SteppingTeam>(s, row, entry)};
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    row_squares_kernel(const __grid_constant__ SortedRows s, double* partials) {
  double sum = 0;
  for (int64_t entry = warp_index(); entry < s.entries;
       entry += int64_t{gridDim.x} * kWarpsPerBlock) {
    if (!starts_run(s, entry)) continue;
    const Run run = run_at(s, s.rows[entry], entry);
    for (int64_t column = 0; column < s.width; column += kTileWidth) {
      Tile<SteppingTeam> tile;
      merge<SteppingTeam>(tile, s, run, column, 1.0F);
#pragma unroll
      for (const float value : tile) sum = add_square(sum, value);
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] += sum;
}

template <class Rule, bool kPrecise>
__global__ void __launch_bounds__(kThreads, kPrecise ? 2 : kResidentBlocks)
    sparse_kernel(const __grid_constant__ SparseCall call) {
  if (is_set(call.leaf.skip)) return;
  const SortedRows& s = call.gradient;
  const int64_t index = warp_index();
  if (call.every_row ? index >= s.table_rows : index >= s.entries || !starts_run(s, index)) return;
  const int64_t row = call.every_row ? index : s.rows[index];
  // The row is on its way while the gradient is merged.
  prefetch_stored_row<SteppingTeam, Rule>(call, row);
  const Run run = run_at(s, row, call.every_row ? first_entry_from<SteppingTeam>(s, row) : index);
  const Rule& rule = *reinterpret_cast<const Rule*>(call.leaf.scalars + 1);
  if constexpr (kPrecise) {
    step_row<SteppingTeam, PreciseTile>(rule, call.leaf.scalars[0], call, run);
  } else {
    step_row<SteppingTeam, PlainTile>(rule, call.leaf.scalars[0], call, run);
  }
}

// PreciseTile is right for a plain leaf too, and each kernel lengthens the build. So only the rules
// that do little but wait for one row get a kernel with fewer registers, and so more warps.
template <class Rule>
constexpr bool kHasPlainKernel = kIsRowwise<Rule> || Rule::kSlots == 0;

template <class... Rules>
auto kernel_for(const SparseCall& call, RuleList<Rules...> /*rules*/) {
  using Kernels = std::array<void (*)(SparseCall), sizeof...(Rules)>;
  return (call.leaf.precise ? Kernels{sparse_kernel<Rules, true>...}
                            : Kernels{sparse_kernel<Rules, !kHasPlainKernel<Rules>>...})
      .at(call.rule);
}

void enqueue_segments(cudaStream_t stream, const SortedRows& rows) {
  launch(segment_kernel, blocks_for_warps(rows.entries / kSegment), stream, rows);
}

}  // namespace

void enqueue_entries(cudaStream_t stream, const Bags& bags, int64_t table_rows, int32_t* rows,
                     int32_t* sources) {
  launch(entries_kernel, pieces(bags.positions, kThreads), stream, bags, table_rows, rows, sources);
}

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
  launch(kernel_for(call, SparseRules{}), blocks_for_warps(warps), stream, call);
}

}  // namespace jk::cuda

// The kernels that prepare the ids of many features: for their lookups, and around XLA's sort.
#include "core/bags.h"
#include "kernels.h"
#include "launch.cuh"

namespace jk::cuda {
namespace {

// A block for each batch of bags, of which each thread takes some neighbours.
__global__ void __launch_bounds__(kThreads)
    bounds_kernel(const __grid_constant__ Batch<Lengths, 256> batch) {
  __shared__ int64_t totals[kThreads];
  const auto [own, run] = share_of(batch, blockIdx.x);
  const int64_t each = pieces(own.bags, kThreads);
  const int64_t last = (run + 1) * own.bags;
  const int64_t begin = run * own.bags + threadIdx.x * each;
  const int64_t end = begin + each < last ? begin + each : last;
  totals[threadIdx.x] = write_bounds(own, begin, end, 0);
  __syncthreads();
  int64_t before = 0;
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) before += totals[thread];
  write_bounds(own, begin, end, before);
}

JK_DEVICE bool holds(const Bags& bags, int64_t bag, int64_t position) {
  const Positions own = positions_of(bags, bag);
  return own.begin <= position && position < own.end;
}

// Any bag, if the position is in none.
JK_DEVICE int64_t bag_of(const Bags& bags, int64_t position) {
  // The first guess is right if all bags are of one size.
  int64_t bag = position * bags.count / bags.positions;
  if (holds(bags, bag, position)) return bag;
  bag = 0;
  for (int64_t high = bags.count - 1; bag < high;) {
    const int64_t middle = (bag + high) / 2;
    if (bags.ends[middle] <= position) {
      bag = middle + 1;
    } else {
      high = middle;
    }
  }
  return bag;
}

// A thread for each position.
__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ Batch<JoinedFeature, 256> batch, Entries joined) {
  const auto [own, block] = share_of(batch, blockIdx.x);
  const Bags& bags = own.bags;
  const int64_t position = block * kThreads + threadIdx.x;
  if (position >= bags.positions) return;
  const int64_t bag = bag_of(bags, position);
  const int64_t id = id_at(bags, position);
  const bool counts = holds(bags, bag, position) && is_below(id, own.table_rows);
  const int64_t entry = own.first_entry + position;
  joined.rows[entry] = static_cast<int32_t>(own.first_row + (counts ? id : own.table_rows));
  joined.sources[entry] = row_of_bag(bags, bag);
  if (joined.weights != nullptr)
    joined.weights[entry] = bags.weights != nullptr ? bags.weights[position] : 1.0F;
}

// A thread for each entry.
__global__ void __launch_bounds__(kThreads)
    split_kernel(const __grid_constant__ Batch<JoinedTable, 256> batch, Entries joined,
                 const int32_t* order) {
  const auto [table, block] = share_of(batch, blockIdx.x);
  const int64_t entry = block * kThreads + threadIdx.x;
  if (entry >= table.entries) return;
  const int64_t place = table.first_entry + entry;
  const int64_t from = order != nullptr ? order[place] : place;
  if (!is_below(from - table.first_entry, table.entries)) return;
  table.own.rows[entry] = static_cast<int32_t>(joined.rows[place] - table.first_row);
  table.own.sources[entry] = joined.sources[from];
  if (table.own.weights != nullptr) table.own.weights[entry] = joined.weights[from];
}

}  // namespace

void enqueue_bounds(cudaStream_t stream, const std::vector<Lengths>& features) {
  launch_batches(bounds_kernel, features, [](const Lengths& own) { return own.runs; }, stream);
}

void enqueue_join(cudaStream_t stream, const std::vector<JoinedFeature>& features, Entries joined) {
  const auto blocks = [](const JoinedFeature& own) { return pieces(own.bags.positions, kThreads); };
  launch_batches(join_kernel, features, blocks, stream, joined);
}

void enqueue_split(cudaStream_t stream, const std::vector<JoinedTable>& tables, Entries joined,
                   const int32_t* order) {
  const auto blocks = [](const JoinedTable& own) { return pieces(own.entries, kThreads); };
  launch_batches(split_kernel, tables, blocks, stream, joined, order);
}

}  // namespace jk::cuda

// The kernels that prepare the ids of many features: for their lookups, and around XLA's sort.
#include "core/bags.h"
#include "kernels.h"
#include "launch.cuh"

namespace jk::cuda {
namespace {

// A block handles one batch of bags, and each thread some neighbouring bags. A thread first adds up
// its lengths. It then writes its bounds again, starting from the total of the threads before it.
__global__ void __launch_bounds__(kThreads)
    bounds_kernel(const __grid_constant__ Batch<Lengths, 256> batch) {
  __shared__ int64_t totals[kThreads];
  const auto [feature, run] = share_of(batch, blockIdx.x);
  const int64_t each = pieces(feature.bags, kThreads);
  const int64_t last = (run + 1) * feature.bags;
  const int64_t begin = run * feature.bags + threadIdx.x * each;
  const int64_t end = begin + each < last ? begin + each : last;
  totals[threadIdx.x] = write_bounds(feature, begin, end, 0);
  __syncthreads();
  int64_t before = 0;
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) before += totals[thread];
  write_bounds(feature, begin, end, before);
}

JK_DEVICE bool holds(const Bags& bags, int64_t bag, int64_t position) {
  const Positions in_bag = positions_of(bags, bag);
  return in_bag.begin <= position && position < in_bag.end;
}

// Finds the bag that holds a position. If none does, it returns an arbitrary bag, so the caller
// must check with `holds`.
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
  const auto [feature, block] = share_of(batch, blockIdx.x);
  const Bags& bags = feature.bags;
  const int64_t position = block * kThreads + threadIdx.x;
  if (position >= bags.positions) return;
  const int64_t bag = bag_of(bags, position);
  const int64_t id = id_at(bags, position);
  const bool counts = holds(bags, bag, position) && is_below(id, feature.table_rows);
  const int64_t entry = feature.first_entry + position;
  joined.rows[entry] = static_cast<int32_t>(feature.first_row + (counts ? id : feature.table_rows));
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
  table.sorted.rows[entry] = static_cast<int32_t>(joined.rows[place] - table.first_row);
  table.sorted.sources[entry] = joined.sources[from];
  if (table.sorted.weights != nullptr) table.sorted.weights[entry] = joined.weights[from];
}

}  // namespace

void enqueue_bounds(cudaStream_t stream, const std::vector<Lengths>& features) {
  launch_batches(
      bounds_kernel, features, [](const Lengths& feature) { return feature.runs; }, stream);
}

void enqueue_join(cudaStream_t stream, const std::vector<JoinedFeature>& features, Entries joined) {
  const auto blocks = [](const JoinedFeature& feature) {
    return pieces(feature.bags.positions, kThreads);
  };
  launch_batches(join_kernel, features, blocks, stream, joined);
}

void enqueue_split(cudaStream_t stream, const std::vector<JoinedTable>& tables, Entries joined,
                   const int32_t* order) {
  const auto blocks = [](const JoinedTable& table) { return pieces(table.entries, kThreads); };
  launch_batches(split_kernel, tables, blocks, stream, joined, order);
}

}  // namespace jk::cuda

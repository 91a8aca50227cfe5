// The global norm, in float64 and without atomics: the order of the sums depends on the sizes
// and dtypes alone, so a step gives the same bits every time, on every GPU.
#include <array>

#include "core/tile.h"
#include "kernels.h"
#include "norm.cuh"

namespace jk::cuda {
namespace {

// A thread keeps this many loads in flight.
constexpr int kSpansPerChunk = 4;

constexpr int64_t kChunk = kSpansPerChunk * kSpan;

using NormBatch = Batch<Values, 192>;

JK_DEVICE double add_chunk(double sum, const Values& leaf, Grouping grouping, int64_t start) {
  const int64_t length = leaf.size - start < kChunk ? leaf.size - start : kChunk;
  const int64_t spans = grouping == Grouping::kUnaligned ? 0 : length / kSpan;
  RawGroup raw[kSpansPerChunk];
#pragma unroll
  for (int span = 0; span < kSpansPerChunk; ++span) {
    raw[span] = span < spans ? fetch(leaf.stream, group_in_span(start + span * kSpan, grouping))
                             : RawGroup{};
  }
#pragma unroll
  for (const RawGroup& raw_group : raw) {
    const Group group = unpack(raw_group, leaf.stream.dtype);
#pragma unroll
    for (const float value : group.values) sum = add_square(sum, value);
  }
  for (int64_t i = spans * kSpan + threadIdx.x; i < length; i += kThreads) {
    sum = add_square(sum, read_one(leaf.stream, start + i));
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    sum_squares_kernel(const __grid_constant__ NormBatch batch, const bool* skip,
                       double* partials) {
  if (is_set(skip)) return;
  double sum = 0;
  for (int64_t chunk = blockIdx.x; chunk < batch.chunks; chunk += gridDim.x) {
    const int index = batch.leaf_of(chunk);
    const int64_t start = (chunk - batch.first_chunk[index]) * kChunk;
    sum = add_chunk(sum, batch.leaves[index], batch.groupings[index], start);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] += sum;
}

__global__ void __launch_bounds__(kThreads)
    finish_norm_kernel(const double* partials, float* norm) {
  double sum = 0;
  for (unsigned i = threadIdx.x; i < kNormPartials; i += kThreads) sum += partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *norm = saturated(sqrt(sum));
}

// For the norms of single leaves, a block sums this many elements of one leaf. As in
// jaxopt_kernels/_dense/leaf_norms.py.
constexpr int64_t kPart = int64_t{1} << 15;
static_assert(kPart % kChunk == 0);

__global__ void __launch_bounds__(kThreads)
    sum_parts_kernel(const __grid_constant__ NormBatch batch, const bool* skip, double* partials) {
  const int index = batch.leaf_of(blockIdx.x);
  const Values& leaf = batch.leaves[index];
  const int64_t first = (blockIdx.x - batch.first_chunk[index]) * kPart;
  const int64_t end = is_set(skip) ? 0 : leaf.size;
  double sum = 0;
#pragma unroll 1
  for (int64_t start = first; start < first + kPart && start < end; start += kChunk)
    sum = add_chunk(sum, leaf, batch.groupings[index], start);
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// A block for each leaf.
__global__ void __launch_bounds__(kThreads)
    finish_leaves_kernel(const __grid_constant__ NormBatch batch, const double* partials,
                         float* norms) {
  const int64_t count = pieces(batch.leaves[blockIdx.x].size, kPart);
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads)
    sum += partials[batch.first_chunk[blockIdx.x] + i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) norms[blockIdx.x] = saturated(sqrt(sum));
}

}  // namespace

int64_t count_leaf_partials(const std::vector<Values>& leaves) {
  int64_t count = 0;
  for (const Values& leaf : leaves) count += pieces(leaf.size, kPart);
  return count;
}

void enqueue_leaf_norms(cudaStream_t stream, const bool* skip, const std::vector<Values>& leaves,
                        double* partials, float* norms) {
  const auto place = [](const Values& leaf) {
    return Placement{pieces(leaf.size, kPart), grouping_of(std::array{leaf.stream})};
  };
  for_each_batch<NormBatch>(leaves, place, [&](const NormBatch& batch) {
    launch(sum_parts_kernel, batch.chunks, stream, batch, skip, partials);
    launch(finish_leaves_kernel, batch.count, stream, batch, partials, norms);
    norms += batch.count;
  });
}

void begin_norm(cudaStream_t stream, double* partials) {
  check(cudaMemsetAsync(partials, 0, kNormPartials * sizeof(double), stream));
}

void finish_norm(cudaStream_t stream, const double* partials, float* norm) {
  launch(finish_norm_kernel, 1, stream, partials, norm);
}

void enqueue_norm(cudaStream_t stream, const bool* skip, const std::vector<Values>& leaves,
                  double* partials, float* norm) {
  begin_norm(stream, partials);
  const auto place = [](const Values& leaf) {
    return Placement{pieces(leaf.size, kChunk), grouping_of(std::array{leaf.stream})};
  };
  for_each_batch<NormBatch>(leaves, place, [&](const NormBatch& batch) {
    launch(sum_squares_kernel, std::min<int64_t>(batch.chunks, kNormPartials), stream, batch, skip,
           partials);
  });
  finish_norm(stream, partials, norm);
}

}  // namespace jk::cuda

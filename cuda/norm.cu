// The global norm, in float64 and without atomics: the order of the sums depends on the sizes
// and dtypes alone, so a step gives the same bits every time, on every GPU.
#include <array>

#include "kernels.h"
#include "launch.cuh"

namespace jk::cuda {
namespace {

// A thread keeps this many loads in flight.
constexpr int kTilesPerChunk = 4;

using NormBatch = Batch<NormLeaf, 192, kTilesPerChunk * kTile>;

// Thread 0 gets the sum.
JK_DEVICE double block_sum(double value) {
  __shared__ double warp_sums[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  double total = 0;
  if (threadIdx.x == 0) {
    for (const double sum : warp_sums) total += sum;
  }
  return total;
}

JK_DEVICE double add_square(double sum, float value) {
  const double wide = value;
  return fma(wide, wide, sum);
}

JK_DEVICE double add_chunk(double sum, const NormLeaf& leaf, Layout layout, int64_t start) {
  const int64_t length =
      leaf.size - start < NormBatch::kElements ? leaf.size - start : NormBatch::kElements;
  const int64_t tiles = layout == Layout::kUnaligned ? 0 : length / kTile;
  RawGroup raw[kTilesPerChunk];
#pragma unroll
  for (int tile = 0; tile < kTilesPerChunk; ++tile) {
    raw[tile] =
        tile < tiles ? fetch(leaf.values, group_in_tile(start + tile * kTile, layout)) : RawGroup{};
  }
#pragma unroll
  for (const RawGroup& own : raw) {
    const Group group = unpack(own, leaf.values.dtype);
#pragma unroll
    for (const float value : group.values) sum = add_square(sum, value);
  }
  for (int64_t i = tiles * kTile + threadIdx.x; i < length; i += kThreads) {
    sum = add_square(sum, read_one(leaf.values, start + i));
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    sum_squares_kernel(const __grid_constant__ NormBatch batch, double* partials) {
  double sum = 0;
  for (int64_t chunk = blockIdx.x; chunk < batch.chunks; chunk += gridDim.x) {
    const int index = batch.leaf_of(chunk);
    const int64_t start = (chunk - batch.first_chunk[index]) * NormBatch::kElements;
    sum = add_chunk(sum, batch.leaves[index], batch.layouts[index], start);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] += sum;
}

__global__ void __launch_bounds__(kThreads)
    finish_norm_kernel(const double* partials, float* norm) {
  double sum = 0;
  for (unsigned i = threadIdx.x; i < kNormPartials; i += kThreads) sum += partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *norm = static_cast<float>(sqrt(sum));
}

}  // namespace

void enqueue_norm(cudaStream_t stream, const std::vector<NormLeaf>& leaves, double* partials,
                  float* norm) {
  check(cudaMemsetAsync(partials, 0, kNormPartials * sizeof(double), stream));
  const auto layout = [](const NormLeaf& leaf) { return layout_of(std::array{leaf.values}); };
  for_each_batch<NormBatch>(leaves, layout, [&](const NormBatch& batch) {
    launch(sum_squares_kernel, std::min<int64_t>(batch.chunks, kNormPartials), stream, batch,
           partials);
  });
  launch(finish_norm_kernel, 1, stream, partials, norm);
}

}  // namespace jk::cuda

// Zeroes many leaves if a flag on the device is set.
#include "kernels.h"
#include "launch.cuh"

namespace jk::cuda {
namespace {

// This many blocks fill a GPU, yet cost next to nothing when the flag is not set.
constexpr int64_t kMostBlocks = 1024;
constexpr int64_t kChunk = 4 * kSpan;

using ClearBatch = Batch<Values, 64>;

__global__ void __launch_bounds__(kThreads)
    clear_kernel(const __grid_constant__ ClearBatch batch, const bool* flag) {
  if (!*flag) return;
  for (int64_t chunk = blockIdx.x; chunk < batch.chunks; chunk += gridDim.x) {
    const int index = batch.leaf_of(chunk);
    const Values& leaf = batch.leaves[index];
    const int64_t start = (chunk - batch.first_chunk[index]) * kChunk;
    const int64_t end = leaf.size - start < kChunk ? leaf.size : start + kChunk;
    for (int64_t i = start + threadIdx.x; i < end; i += kThreads) write_one(leaf.stream, i, 0.0F);
  }
}

}  // namespace

void enqueue_clear(cudaStream_t stream, const bool* flag, const std::vector<Values>& leaves) {
  const auto place = [](const Values& leaf) {
    return Placement{pieces(leaf.size, kChunk), Grouping::kUnaligned};
  };
  for_each_batch<ClearBatch>(leaves, place, [&](const ClearBatch& batch) {
    launch(clear_kernel, std::min(batch.chunks, kMostBlocks), stream, batch, flag);
  });
}

}  // namespace jk::cuda

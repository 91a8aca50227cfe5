// Plans launches over many leaves, which travel by value in the kernel's arguments: a list in
// device memory would need a copy, and could not be captured in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "access.cuh"
#include "kernels.h"

namespace jk::cuda {

inline constexpr int kThreads = 256;
// Asking for three resident blocks on a multiprocessor allows each thread 80 registers. Without
// that bound, ptxas uses fewer on some GPUs, and spills.
inline constexpr int kResidentBlocks = 3;
template <class Rule>
inline constexpr int kResidentBlocksFor = Rule::kSlots > 2 ? 2 : kResidentBlocks;
inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

// Every lane gets the sum.
template <class T>
JK_DEVICE T warp_sum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// A span is the elements that one block covers when each of its threads takes one group.
inline constexpr int64_t kSpan = int64_t{kThreads} * kGroup;

// Which of a span's elements each thread takes.
enum class Grouping : uint8_t {
  kUnaligned,  // One element at a time.
  kAdjacent,   // A thread takes eight neighbours.
  kSplit,      // All float32: a thread takes two runs of four, so a warp's access has no gaps.
};

inline bool is_aligned(const Stream& stream) {
  return (reinterpret_cast<uintptr_t>(stream.in) | reinterpret_cast<uintptr_t>(stream.out)) %
             sizeof(uint4) ==
         0;
}

template <class Streams>
Grouping grouping_of(const Streams& streams) {
  Grouping grouping = Grouping::kSplit;
  for (const Stream& stream : streams) {
    if (!is_aligned(stream)) return Grouping::kUnaligned;
    const bool used = stream.in != nullptr || stream.out != nullptr;
    if (used && stream.dtype != Dtype::kFloat32) grouping = Grouping::kAdjacent;
  }
  return grouping;
}

JK_DEVICE GroupAt group_in_span(int64_t span_start, Grouping grouping) {
  const int64_t thread = threadIdx.x;
  if (grouping == Grouping::kSplit)
    return {span_start + thread * 4, span_start + kSpan / 2 + thread * 4};
  return {span_start + thread * kGroup, span_start + thread * kGroup + 4};
}

JK_HOST_DEVICE int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

struct Placement {
  int64_t chunks;
  Grouping grouping;
};

// The leaves of one launch. Each is cut into chunks, and the chunks of all leaves are numbered in
// one sequence. For example, leaves of 3 and 2 chunks have the `first_chunk`s 0 and 3.
template <class AnyLeaf, int kCapacity>
struct Batch {
  static constexpr int kLeaves = kCapacity;

  AnyLeaf leaves[kCapacity];
  int64_t first_chunk[kCapacity];
  Grouping groupings[kCapacity];
  int count;
  int64_t chunks;

  [[nodiscard]] JK_DEVICE int leaf_of(int64_t chunk) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_chunk[middle] <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

template <class AnyBatch, class AnyLeaf, class Place, class Visit>
void for_each_batch(const std::vector<AnyLeaf>& leaves, Place place, Visit visit) {
  static_assert(sizeof(AnyBatch) < 32000, "CUDA limits a kernel's arguments to 32,764 bytes");
  for (size_t next = 0; next < leaves.size();) {
    AnyBatch batch{};
    for (; next < leaves.size() && batch.count < AnyBatch::kLeaves; ++next, ++batch.count) {
      batch.leaves[batch.count] = leaves[next];
      const Placement placement = place(leaves[next]);
      batch.groupings[batch.count] = placement.grouping;
      batch.first_chunk[batch.count] = batch.chunks;
      batch.chunks += placement.chunks;
    }
    visit(batch);
  }
}

// The leaf that a chunk belongs to, and which of that leaf's chunks it is.
template <class AnyLeaf>
struct Share {
  const AnyLeaf& leaf;
  int64_t chunk;
};

template <class AnyLeaf, int kCapacity>
JK_DEVICE Share<AnyLeaf> share_of(const Batch<AnyLeaf, kCapacity>& batch, int64_t chunk) {
  const int index = batch.leaf_of(chunk);
  return {batch.leaves[index], chunk - batch.first_chunk[index]};
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, cudaStream_t stream,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT_MAX) check(cudaErrorInvalidConfiguration);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Launches a kernel on batches of the leaves, with `blocks(leaf)` blocks for each leaf. The
// kernel's parameters are a batch, followed by `arguments`.
template <class AnyBatch, class... Parameters, class AnyLeaf, class Blocks, class... Arguments>
void launch_batches(void (*kernel)(AnyBatch, Parameters...), const std::vector<AnyLeaf>& leaves,
                    Blocks blocks, cudaStream_t stream, const Arguments&... arguments) {
  for_each_batch<AnyBatch>(
      leaves, [&](const AnyLeaf& leaf) { return Placement{blocks(leaf), Grouping::kUnaligned}; },
      [&](const AnyBatch& batch) { launch(kernel, batch.chunks, stream, batch, arguments...); });
}

}  // namespace jk::cuda

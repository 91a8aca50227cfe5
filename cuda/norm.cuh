// What the dense and the sparse norm share.
#pragma once

#include "launch.cuh"

namespace jk::cuda {

JK_DEVICE double add_square(double sum, float value) {
  const double wide = value;
  return fma(wide, wide, sum);
}

// Thread 0 gets the sum.
JK_DEVICE double block_sum(double value) {
  __shared__ double warp_sums[kThreads / kWarp];
  value = warp_sum(value);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  double total = 0;
  if (threadIdx.x == 0) {
    for (const double sum : warp_sums) total += sum;
  }
  return total;
}

// Between these two, kernels of at most kNormPartials blocks add squares to `partials`.
void begin_norm(cudaStream_t stream, double* partials);
void finish_norm(cudaStream_t stream, const double* partials, float* norm);

}  // namespace jk::cuda

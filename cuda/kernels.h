// The launches that the handlers enqueue. Nothing here allocates on the device or waits for it, so
// all of it can be captured in a CUDA graph. A failed launch throws std::runtime_error.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "core/leaf.h"
#include "core/sparse.h"

namespace jk::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

void enqueue_dense(cudaStream_t stream, int rule, std::vector<Leaf> leaves);

// Two parts of `enqueue_dense`. The first takes what is in a usual format out of the list, and the
// second is for any leaves that are `precise`.
void enqueue_fixed(cudaStream_t stream, int rule, std::vector<Leaf>& leaves);
void enqueue_precise(cudaStream_t stream, int rule, const std::vector<Leaf>& leaves);

// About as many blocks as the largest GPUs hold at once. As in
// jaxopt_kernels/_dense/global_norm.py.
inline constexpr int kNormPartials = 1024;

void enqueue_norm(cudaStream_t stream, const bool* skip, const std::vector<Values>& leaves,
                  double* partials, float* norm);

// The compute capabilities that the kernels were compiled for, as 10 * major + minor.
std::vector<int> compiled_capabilities();

void enqueue_clear(cudaStream_t stream, const bool* flag, const std::vector<Values>& leaves);

// For each position: its id, or `table_rows` if that is outside the table or in no bag; and its
// bag.
void enqueue_entries(cudaStream_t stream, const Bags& bags, int64_t table_rows, int32_t* rows,
                     int32_t* sources);
void enqueue_bags(cudaStream_t stream, const BagCall& call);
void enqueue_sparse_norm(cudaStream_t stream, const SortedRows& rows, double* partials,
                         float* norm);
void enqueue_sparse(cudaStream_t stream, const SparseCall& call);

}  // namespace jk::cuda

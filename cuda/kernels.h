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

// Two parts of `enqueue_dense`. `enqueue_fixed` steps whatever is in one of the usual formats
// (core/formats.h), and removes that from `leaves`. `enqueue_precise` steps any leaves that are
// `precise`.
void enqueue_fixed(cudaStream_t stream, int rule, std::vector<Leaf>& leaves);
void enqueue_precise(cudaStream_t stream, int rule, const std::vector<Leaf>& leaves);

// About as many blocks as the largest GPUs hold at once. As in
// jaxopt_kernels/_dense/global_norm.py.
inline constexpr int kNormPartials = 1024;

void enqueue_norm(cudaStream_t stream, const bool* skip, const std::vector<Values>& leaves,
                  double* partials, float* norm);

// `enqueue_leaf_norms` takes a separate norm of each leaf. Its `partials` must have room for
// `count_leaf_partials(leaves)` sums.
int64_t count_leaf_partials(const std::vector<Values>& leaves);
void enqueue_leaf_norms(cudaStream_t stream, const bool* skip, const std::vector<Values>& leaves,
                        double* partials, float* norms);

void enqueue_clear(cudaStream_t stream, const bool* flag, const std::vector<Values>& leaves);

// XLA sorts the entries of many tables at once, as if the tables were stacked into one. In that
// joined table, each has one extra row, which its padding goes to. For example, tables of 10 and 20
// rows get the `first_row`s 0 and 11, and their padding has the rows 10 and 31.
struct JoinedFeature {
  Bags bags;
  int64_t table_rows, first_row, first_entry;
};

struct JoinedTable {
  Entries sorted;
  int64_t entries, first_row, first_entry;
};

void enqueue_bounds(cudaStream_t stream, const std::vector<Lengths>& features);
void enqueue_join(cudaStream_t stream, const std::vector<JoinedFeature>& features, Entries joined);
// Splits the joined entries into each table's. `joined.rows` is sorted. If `order` is null, so are
// the sources and weights. Otherwise those of sorted entry i are at the index order[i].
void enqueue_split(cudaStream_t stream, const std::vector<JoinedTable>& tables, Entries joined,
                   const int32_t* order);

void enqueue_bags(cudaStream_t stream, const std::vector<BagCall>& calls);
void enqueue_sparse_norm(cudaStream_t stream, const std::vector<SortedRows>& gradients,
                         double* partials, float* norm);
// All calls have one rule.
void enqueue_sparse(cudaStream_t stream, const std::vector<SparseCall>& calls);

}  // namespace jk::cuda

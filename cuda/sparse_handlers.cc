// The CUDA custom calls for embedding tables. XLA itself sorts the ids and sums the lengths.
#include "binding.h"
#include "ffi/sparse_operands.h"

namespace jk {
namespace {

ffi::Error bag_sums(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    bool weighted) {
  return catching_errors(
      [&] { cuda::enqueue_bags(stream, decode_bag_sums({operands, results}, weighted)); });
}

ffi::Error bag_entries(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       bool weighted, int64_t table_rows) {
  return catching_errors([&] {
    require(table_rows > 0 && table_rows <= INT32_MAX, "the table has too few or too many rows");
    Cursor cursor(operands, results);
    const Bags bags = decode_bags(cursor, weighted);
    require(bags.count > 0, "there are no bags");
    int32_t* rows = data_of<ffi::S32>(cursor.result(), bags.positions);
    int32_t* sources = data_of<ffi::S32>(cursor.result(), bags.positions);
    cursor.finish_results();
    cuda::enqueue_entries(stream, bags, table_rows, rows, sources);
  });
}

ffi::Error sparse_norm(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       bool weighted, int64_t table_rows) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    const SortedRows rows = decode_sorted_rows(cursor, table_rows, weighted);
    float* norm = data_of<ffi::F32>(cursor.result(), 1);
    double* partials = norm_partials(cursor.result());
    cursor.finish_operands();
    cursor.finish_results();
    cuda::enqueue_sparse_norm(stream, rows, partials, norm);
  });
}

ffi::Error sparse_step(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       bool weighted, int64_t table_rows, std::string_view rule, int32_t row,
                       int32_t flags, uint32_t salt, bool every_row) {
  return catching_errors([&] {
    cuda::enqueue_sparse(
        stream, decode_sparse({operands, results, copying_on(stream)}, rule, {row, flags, salt},
                              table_rows, weighted, every_row));
  });
}

JK_CAPTURABLE_HANDLER(kBagSums, bag_sums, bind_bags(with_stream()));
JK_CAPTURABLE_HANDLER(kBagEntries, bag_entries, bind_rows(with_stream()));
JK_CAPTURABLE_HANDLER(kSparseNorm, sparse_norm, bind_rows(with_stream()));
JK_CAPTURABLE_HANDLER(kSparseStep, sparse_step, bind_sparse(with_stream()));

}  // namespace

std::vector<NamedHandler> sparse_handlers() {
  return {{"bag_sums", kBagSums},
          {"bag_entries", kBagEntries},
          {"sparse_norm", kSparseNorm},
          {"sparse_step", kSparseStep}};
}

}  // namespace jk

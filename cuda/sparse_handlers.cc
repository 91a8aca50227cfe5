// The CUDA custom calls for embedding tables. XLA itself sorts the ids.
#include "binding.h"
#include "ffi/one_table.h"
#include "ffi/sparse_operands.h"

namespace jk {
namespace {

using Operands = ffi::RemainingArgs;
using Results = ffi::RemainingRets;

ffi::Error feature_bounds(cudaStream_t stream, Operands operands, Results results,
                          RecordNumbers numbers) {
  return catching_errors(
      [&] { cuda::enqueue_bounds(stream, decode_lengths({operands, results}, numbers)); });
}

ffi::Error feature_sums(cudaStream_t stream, Operands operands, Results results,
                        RecordNumbers numbers) {
  return catching_errors(
      [&] { cuda::enqueue_bags(stream, decode_sums({operands, results}, numbers)); });
}

// Operands and records: as the CPU's table_sort. Results: the entries of all tables, unsorted.
ffi::Error table_join(cudaStream_t stream, Operands operands, Results results,
                      RecordNumbers numbers) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    std::vector<cuda::JoinedFeature> features;
    int64_t rows = 0;
    int64_t entries = 0;
    bool weighted = false;
    for (const Unsorted& table : decode_unsorted(cursor, numbers)) {
      for (const Bags& bags : table.features) {
        features.push_back({bags, table.table_rows, rows, entries});
        entries += bags.positions;
      }
      rows += table.table_rows + 1;
      weighted = weighted || table.weighted;
    }
    require(rows - 1 <= INT32_MAX && entries <= INT32_MAX, "the tables are too large for one sort");
    const Entries joined = decode_entries(cursor, entries, weighted);
    cursor.finish_results();
    cuda::enqueue_join(stream, features, joined);
  });
}

// A table's record has its number of rows, its number of entries, and whether it is weighted. If no
// table is weighted, the operands are the sorted rows and the sorted sources. Otherwise they are
// the sorted rows, the unsorted sources and weights, and the order that sorts those. The results
// are those of the CPU's table_sort.
ffi::Error table_split(cudaStream_t stream, Operands operands, Results results,
                       RecordNumbers numbers) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    std::vector<cuda::JoinedTable> tables;
    int64_t rows = 0;
    int64_t entries = 0;
    bool weighted = false;
    for (Records records(numbers); records.more();) {
      const int64_t table_rows = records.table_rows();
      const int64_t count = records.count();
      const Entries sorted = decode_entries(cursor, count, records.flag());
      tables.push_back({sorted, count, rows, entries});
      rows += table_rows + 1;
      entries += count;
      weighted = weighted || sorted.weights != nullptr;
    }
    const Entries joined{data_of<ffi::S32>(cursor.operand(), entries),
                         data_of<ffi::S32>(cursor.operand(), entries),
                         weighted ? data_of<ffi::F32>(cursor.operand(), entries) : nullptr};
    const int32_t* order = weighted ? data_of<ffi::S32>(cursor.operand(), entries) : nullptr;
    cursor.finish_operands();
    cursor.finish_results();
    cuda::enqueue_split(stream, tables, joined, order);
  });
}

ffi::Error table_norm(cudaStream_t stream, Operands operands, Results results,
                      RecordNumbers numbers) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    const std::vector<SortedRows> gradients = decode_gradients(cursor, numbers);
    float* norm = data_of<ffi::F32>(cursor.result(), 1);
    double* partials = norm_partials(cursor.result());
    cursor.finish_results();
    cuda::enqueue_sparse_norm(stream, gradients, partials, norm);
  });
}

template <bool kMayBeParts>
ffi::Error table_step(cudaStream_t stream, Operands operands, Results results,
                      RecordNumbers numbers, std::string_view rule, bool every_row) {
  return catching_errors([&] {
    cuda::enqueue_sparse(stream, decode_steps({operands, results, copying_on(stream)}, numbers,
                                              rule, every_row, kMayBeParts));
  });
}

JK_CAPTURABLE_HANDLER(kFeatureBounds, feature_bounds, bind_numbers(with_stream()));
JK_CAPTURABLE_HANDLER(kFeatureSums, feature_sums, bind_numbers(with_stream()));
JK_CAPTURABLE_HANDLER(kTableJoin, table_join, bind_numbers(with_stream()));
JK_CAPTURABLE_HANDLER(kTableSplit, table_split, bind_numbers(with_stream()));
JK_CAPTURABLE_HANDLER(kTableNorm, table_norm, bind_numbers(with_stream()));
JK_CAPTURABLE_HANDLER(kTableStep, table_step<false>, bind_steps(with_stream()));
JK_CAPTURABLE_HANDLER(kColumnStep, table_step<true>, bind_steps(with_stream()));

// The rest serve exported programs: see ffi/one_table.h.
JK_CAPTURABLE_HANDLER(kBagSums, (one_table::bag_sums<feature_sums, cudaStream_t>),
                      one_table::bind_bags(with_stream()));
JK_CAPTURABLE_HANDLER(kBagEntries, (one_table::sort_rows<table_join, cudaStream_t>),
                      one_table::bind_rows(with_stream()));
JK_CAPTURABLE_HANDLER(kSparseNorm, (one_table::sparse_norm<table_norm, cudaStream_t>),
                      one_table::bind_rows(with_stream()));
JK_CAPTURABLE_HANDLER(kSparseStep, (one_table::sparse_step<table_step<false>, cudaStream_t>),
                      one_table::bind_sparse(with_stream()));

}  // namespace

std::vector<NamedHandler> sparse_handlers() {
  return {{"feature_bounds", kFeatureBounds}, {"feature_sums", kFeatureSums},
          {"table_join", kTableJoin},         {"table_split", kTableSplit},
          {"table_norm", kTableNorm},         {"table_step", kTableStep},
          {"column_step", kColumnStep},       {"bag_sums", kBagSums},
          {"bag_entries", kBagEntries},       {"sparse_norm", kSparseNorm},
          {"sparse_step", kSparseStep}};
}

}  // namespace jk

// Handlers for a single table, which exported programs may call by name. Each turns its attributes
// into the records that sparse_operands.h describes, and then calls the handler for many tables.
#pragma once

#include "ffi/sparse_operands.h"

namespace jk::one_table {

using Operands = ffi::RemainingArgs;
using Results = ffi::RemainingRets;
using Record = std::vector<int64_t>;

// The record of a group that has a single feature. The feature is ragged, and has the array of sums
// to itself, so `first` is 0 and `step` is 1. `unsorted` gives the record of a table with one such
// feature.
inline Record feature(bool weighted) { return {1, 1, weighted ? 1 : 0, 0, 1}; }

inline Record unsorted(bool weighted, int64_t table_rows) {
  return {table_rows, 1, 1, weighted ? 1 : 0, 0, 1};
}

// The record of a sparse gradient. Its width is that of a row of the gradient's values, which are
// the operand at index `place`.
inline Record gradient(Operands operands, size_t place, bool weighted, int64_t table_rows) {
  const auto values = operands.get<ffi::AnyBuffer>(place);
  const bool has_rows =
      values.has_value() && values->dimensions().size() > 0 && size_of(*values) > 0;
  return {table_rows, has_rows ? size_of(*values) / values->dimensions()[0] : 0, weighted ? 1 : 0};
}

// `Context` is the back end's pool or stream.
template <auto kMany, class Context>
ffi::Error bag_sums(Context context, Operands operands, Results results, bool weighted) {
  return kMany(context, operands, results, feature(weighted));
}

template <auto kMany, class Context>
ffi::Error sparse_norm(Context context, Operands operands, Results results, bool weighted,
                       int64_t table_rows) {
  return kMany(context, operands, results, gradient(operands, 0, weighted, table_rows));
}

template <auto kMany, class Context>
ffi::Error sort_rows(Context context, Operands operands, Results results, bool weighted,
                     int64_t table_rows) {
  return kMany(context, operands, results, unsorted(weighted, table_rows));
}

template <auto kMany, class Context>
ffi::Error sparse_step(Context context, Operands operands, Results results, bool weighted,
                       int64_t table_rows, std::string_view rule, int32_t row, int32_t flags,
                       uint32_t salt, bool every_row) {
  Record record = gradient(operands, 1, weighted, table_rows);
  record.insert(record.end(), {row, flags, salt});
  return kMany(context, operands, results, record, rule, every_row);
}

template <class Binding>
auto bind_bags(Binding&& binding) {
  return std::forward<Binding>(binding).RemainingArgs().RemainingRets().template Attr<bool>(
      "weighted");
}

template <class Binding>
auto bind_rows(Binding&& binding) {
  return bind_bags(std::forward<Binding>(binding)).template Attr<int64_t>("table_rows");
}

template <class Binding>
auto bind_sparse(Binding&& binding) {
  return bind_rows(std::forward<Binding>(binding))
      .template Attr<std::string_view>("rule")
      .template Attr<int32_t>("row")
      .template Attr<int32_t>("flags")
      .template Attr<uint32_t>("salt")
      .template Attr<bool>("every_row");
}

}  // namespace jk::one_table

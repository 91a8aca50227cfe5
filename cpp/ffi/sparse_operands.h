// As operands.h, for the sparse calls. The values of ids and indices are the kernels' to check.
#pragma once

#include "core/sparse.h"
#include "ffi/cursor.h"

namespace jk {

// Operands: ids, starts, ends, and weights if there are any.
Bags decode_bags(Cursor& cursor, bool weighted);

// Operands: the table, then the bags. Results: each bag's sum, and the number of its members.
BagCall decode_bag_sums(Cursor cursor, bool weighted);

// Operands: values, rows, sources, and weights if there are any. Result: the scratch array.
SortedRows decode_sorted_rows(Cursor& cursor, int64_t table_rows, bool weighted);

// As a dense call of one leaf, whose gradient is sorted rows. It writes some rows, so an update
// needs an operand of zeros. Any further operands only make XLA run it after they are computed.
SparseCall decode_sparse(Cursor cursor, std::string_view rule, LeafAttributes attributes,
                         int64_t table_rows, bool weighted, bool every_row);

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

}  // namespace jk

#include "ffi/sparse_operands.h"

namespace jk {
namespace {

IdType id_type_of(const ffi::AnyBuffer& ids) {
  switch (ids.element_type()) {
    case ffi::S32: return IdType::kInt32;
    case ffi::U32: return IdType::kUint32;
    case ffi::S64: return IdType::kInt64;
    case ffi::U64: return IdType::kUint64;
    default: throw std::invalid_argument("the ids are not 32- or 64-bit integers");
  }
}

int64_t rows_of(const ffi::AnyBuffer& buffer) {
  require(buffer.dimensions().size() > 0 && size_of(buffer) > 0,
          "an array of rows is empty or has no axis");
  return buffer.dimensions()[0];
}

}  // namespace

Bags decode_bags(Cursor& cursor, bool weighted) {
  const ffi::AnyBuffer ids = cursor.operand();
  const ffi::AnyBuffer starts = cursor.operand();
  Bags bags{};
  bags.ids = ids.untyped_data();
  bags.id_type = id_type_of(ids);
  bags.positions = size_of(ids);
  bags.count = size_of(starts);
  require(bags.positions <= INT32_MAX && bags.count <= INT32_MAX, "there are too many ids or bags");
  bags.starts = data_of<ffi::S32>(starts, bags.count);
  bags.ends = data_of<ffi::S32>(cursor.operand(), bags.count);
  if (weighted) bags.weights = data_of<ffi::F32>(cursor.operand(), bags.positions);
  cursor.finish_operands();
  return bags;
}

BagCall decode_bag_sums(Cursor cursor, bool weighted) {
  const ffi::AnyBuffer table = cursor.operand();
  BagCall call{};
  call.table = input_stream(table);
  call.table_rows = rows_of(table);
  require(call.table_rows <= INT32_MAX, "the table has too few or too many rows");
  call.width = size_of(table) / call.table_rows;
  call.bags = decode_bags(cursor, weighted);
  call.sums = data_of<ffi::F32>(cursor.result(), checked_product(call.bags.count, call.width));
  call.members = data_of<ffi::S32>(cursor.result(), call.bags.count);
  cursor.finish_results();
  return call;
}

SortedRows decode_sorted_rows(Cursor& cursor, int64_t table_rows, bool weighted) {
  require(table_rows > 0 && table_rows <= INT32_MAX, "the table has too few or too many rows");
  const ffi::AnyBuffer values = cursor.operand();
  const ffi::AnyBuffer rows = cursor.operand();
  SortedRows s{};
  s.values = input_stream(values);
  s.value_rows = rows_of(values);
  s.width = size_of(values) / s.value_rows;
  s.table_rows = table_rows;
  s.entries = size_of(rows);
  s.rows = data_of<ffi::S32>(rows, s.entries);
  s.sources = data_of<ffi::S32>(cursor.operand(), s.entries);
  if (weighted) s.weights = data_of<ffi::F32>(cursor.operand(), s.entries);
  s.segment_sums =
      data_of<ffi::F32>(cursor.result(), checked_product(s.entries / kSegment + 1, s.width));
  return s;
}

SparseCall decode_sparse(Cursor cursor, std::string_view rule, LeafAttributes attributes,
                         int64_t table_rows, bool weighted, bool every_row) {
  const RuleShape shape = find_rule(rule, SparseRules{});
  cursor.scalars(shape);
  const ffi::AnyBuffer values = Cursor(cursor).operand();
  SparseCall call{shape.number, every_row, decode_sorted_rows(cursor, table_rows, weighted), {}};
  call.leaf = cursor.leaf(attributes, table_rows, values);
  cursor.finish_results();
  return call;
}

}  // namespace jk

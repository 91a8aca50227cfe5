#include "ffi/sparse_operands.h"

namespace jk {
namespace {

constexpr const char* kTooManyIds = "there are too many ids or bags";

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

int64_t last_row_of(const Bags& bags) { return bags.first + (bags.count - 1) * bags.step; }

Bags decode_feature(Cursor& cursor, Records& records) {
  const bool ragged = records.flag();
  const bool weighted = records.flag();
  const ffi::AnyBuffer ids = cursor.operand();
  Bags bags{};
  bags.first = static_cast<int32_t>(records.next(0, INT32_MAX));
  bags.step = records.count();
  bags.ids = ids.untyped_data();
  bags.id_type = id_type_of(ids);
  bags.positions = size_of(ids);
  if (ragged) {
    const ffi::AnyBuffer starts = cursor.operand();
    bags.count = rows_of(starts);
    bags.starts = data_of<ffi::S32>(starts, bags.count);
    bags.ends = data_of<ffi::S32>(cursor.operand(), bags.count);
  } else {
    rows_of(ids);
    bags.slots = ids.dimensions().back();
    bags.count = bags.positions / bags.slots;
  }
  require(bags.positions <= INT32_MAX && bags.count <= INT32_MAX && last_row_of(bags) <= INT32_MAX,
          kTooManyIds);
  if (weighted) bags.weights = data_of<ffi::F32>(cursor.operand(), bags.positions);
  return bags;
}

// Hands out parts of one result.
class Scratch {
 public:
  explicit Scratch(const ffi::AnyBuffer& buffer)
      : left_(size_of(buffer)), next_(data_of<ffi::F32>(buffer, left_)) {}

  float* take(int64_t size) {
    require(size <= left_, "the scratch array is too small");
    left_ -= size;
    return std::exchange(next_, next_ + size);
  }

 private:
  int64_t left_;
  float* next_;
};

SortedRows decode_gradient(Cursor& cursor, Records& records, Scratch& scratch) {
  const ffi::AnyBuffer values = cursor.operand();
  const ffi::AnyBuffer rows = cursor.operand();
  SortedRows s{};
  s.values = input_stream(values);
  s.stride = size_of(values) / rows_of(values);
  s.table_rows = records.table_rows();
  s.width = records.next(1, size_of(values));
  s.value_rows = (size_of(values) - s.width) / s.stride + 1;
  s.entries = size_of(rows);
  s.rows = data_of<ffi::S32>(rows, s.entries);
  s.sources = data_of<ffi::S32>(cursor.operand(), s.entries);
  if (records.flag()) s.weights = data_of<ffi::F32>(cursor.operand(), s.entries);
  s.segment_sums = scratch.take(checked_product(s.entries / kSegment + 1, s.width));
  return s;
}

void decode_part(Cursor& cursor, Records& records, int64_t whole_width, int64_t places,
                 SparseCall& call) {
  const bool is_first_pass = records.flag();
  require(call.leaf.sharing != (is_first_pass ? Sharing::kTakesScales : Sharing::kFindsScales),
          "a table's flags are of another pass");
  const ffi::AnyBuffer given = cursor.operand();
  float* numbers = data_of<ffi::F32>(given, 2 * places);
  if (is_first_pass) {
    numbers = data_of<ffi::F32>(cursor.result(), 2 * places);
    cursor.start_as(given, numbers);
  }
  call.whole = {numbers, numbers + places, static_cast<int32_t>(whole_width), is_first_pass};
  call.leaf.precise = true;
  call.leaf.cuts[0] = {call.gradient.width, whole_width - call.gradient.width};
}

}  // namespace

std::vector<Lengths> decode_lengths(Cursor cursor, RecordNumbers numbers) {
  std::vector<Lengths> features;
  for (Records records(numbers); records.more();) {
    const ffi::AnyBuffer lengths = cursor.operand();
    rows_of(lengths);
    const int64_t size = size_of(lengths);
    const int64_t bags = lengths.dimensions().back();
    features.push_back({data_of<ffi::S32>(lengths, size), data_of<ffi::S32>(cursor.result(), size),
                        data_of<ffi::S32>(cursor.result(), size), size / bags, bags,
                        records.next(0, INT32_MAX, kTooManyIds)});
  }
  cursor.finish_operands();
  cursor.finish_results();
  return features;
}

std::vector<BagCall> decode_sums(Cursor cursor, RecordNumbers numbers) {
  std::vector<BagCall> calls;
  for (Records records(numbers); records.more();) {
    const int64_t features = records.count();
    const ffi::AnyBuffer sums = cursor.result();
    const ffi::AnyBuffer members = cursor.result();
    for (int64_t feature = 0; feature < features; ++feature) {
      const ffi::AnyBuffer table = cursor.operand();
      BagCall& call = calls.emplace_back();
      call.table = input_stream(table);
      call.table_rows = rows_of(table);
      require(call.table_rows <= INT32_MAX, "the table has too few or too many rows");
      call.width = size_of(table) / call.table_rows;
      call.bags = decode_feature(cursor, records);
      call.sums = data_of<ffi::F32>(sums, size_of(sums));
      call.stride = size_of(sums) / rows_of(sums);
      require(checked_product(last_row_of(call.bags), call.stride) <= size_of(sums) - call.width,
              "arrays that belong together differ in size");
      call.members =
          data_of<ffi::S32>(members, features * call.bags.count) + feature * call.bags.count;
    }
  }
  cursor.finish_operands();
  cursor.finish_results();
  return calls;
}

std::vector<Unsorted> decode_unsorted(Cursor& cursor, RecordNumbers numbers) {
  std::vector<Unsorted> tables;
  for (Records records(numbers); records.more();) {
    Unsorted& table = tables.emplace_back();
    table.table_rows = records.table_rows();
    for (int32_t left = records.count(); left > 0; --left) {
      const Bags& bags = table.features.emplace_back(decode_feature(cursor, records));
      table.positions += bags.positions;
      table.weighted = table.weighted || bags.weights != nullptr;
    }
    require(table.positions <= INT32_MAX, kTooManyIds);
  }
  cursor.finish_operands();
  return tables;
}

Entries decode_entries(Cursor& cursor, int64_t count, bool weighted) {
  return {data_of<ffi::S32>(cursor.result(), count), data_of<ffi::S32>(cursor.result(), count),
          weighted ? data_of<ffi::F32>(cursor.result(), count) : nullptr};
}

std::vector<SortedRows> decode_gradients(Cursor& cursor, RecordNumbers numbers) {
  std::vector<SortedRows> gradients;
  Scratch scratch(cursor.result());
  for (Records records(numbers); records.more();)
    gradients.push_back(decode_gradient(cursor, records, scratch));
  cursor.finish_operands();
  return gradients;
}

std::vector<SparseCall> decode_steps(Cursor cursor, RecordNumbers numbers, std::string_view rule,
                                     bool every_row, bool may_be_parts) {
  const RuleShape shape = find_rule(rule, SparseRules{});
  cursor.scalars(shape);
  std::vector<SparseCall> calls;
  Scratch scratch(cursor.result());
  for (Records records(numbers); records.more();) {
    const SortedRows s = decode_gradient(cursor, records, scratch);
    const LeafAttributes attributes{static_cast<int32_t>(records.next(INT32_MIN, INT32_MAX)),
                                    static_cast<int32_t>(records.next(INT32_MIN, INT32_MAX)),
                                    static_cast<uint32_t>(records.next(0, UINT32_MAX))};
    const int64_t size = checked_product(s.table_rows, s.width);
    const int64_t whole_width = may_be_parts ? records.next(s.width, INT32_MAX) : s.width;
    const bool is_part = whole_width != s.width;
    const int64_t places = every_row ? s.table_rows : s.entries;
    const Leaf leaf =
        cursor.leaf(attributes, size, s.width, s.table_rows, nullptr, is_part ? places : 0);
    SparseCall& call = calls.emplace_back(SparseCall{shape.number, every_row, s, leaf, {}});
    if (is_part) decode_part(cursor, records, whole_width, places, call);
  }
  cursor.finish_results();
  return calls;
}

}  // namespace jk

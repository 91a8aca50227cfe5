// Like operands.h, but for the sparse calls. The values of ids and indices are not checked here:
// the kernels do that.
//
// Each call serves many features or tables. Its attribute `numbers` is a flat list of integers,
// with a few of them, called a record, for each feature or table.
#pragma once

#include "core/sparse.h"
#include "ffi/cursor.h"

namespace jk {

using RecordNumbers = ffi::Span<const int64_t>;

// Reads the numbers in order, checking each.
class Records {
 public:
  explicit Records(RecordNumbers numbers) : numbers_(numbers) {}

  [[nodiscard]] bool more() const { return next_ < numbers_.size(); }

  int64_t next(int64_t least, int64_t most, const char* problem = "a record is out of range") {
    require(more(), "the call's records end early");
    require(numbers_[next_] >= least && numbers_[next_] <= most, problem);
    return numbers_[next_++];
  }

  bool flag() { return next(0, 1) != 0; }
  int32_t count() { return static_cast<int32_t>(next(1, INT32_MAX)); }
  int64_t table_rows() { return next(1, INT32_MAX, "the table has too few or too many rows"); }

 private:
  RecordNumbers numbers_;
  size_t next_ = 0;
};

// Record: the number of ids. Operand: the lengths. Results: the starts and the ends.
std::vector<Lengths> decode_lengths(Cursor cursor, RecordNumbers numbers);

// A feature's record says whether it is ragged and whether it is weighted, and then has the `first`
// and `step` of its Bags. Its operands are the ids, the starts and ends if it is ragged, and any
// weights.
//
// A group is some features whose sums lie in one array. Its record is the number of its features,
// followed by their records. Each feature has its table as an operand, before those above. A group
// has two results: the sums, and for each feature the number of members in each bag.
std::vector<BagCall> decode_sums(Cursor cursor, RecordNumbers numbers);

struct Unsorted {
  int64_t table_rows;
  std::vector<Bags> features;
  int64_t positions;
  bool weighted;
};

// Record of a table: its rows, its number of features, then their records.
std::vector<Unsorted> decode_unsorted(Cursor& cursor, RecordNumbers numbers);

// Results: rows, sources, and weights if there are any.
Entries decode_entries(Cursor& cursor, int64_t count, bool weighted);

// Record: the table's rows and width, and whether it is weighted. Operands: values, rows, sources,
// and any weights. Result: one scratch array for all.
std::vector<SortedRows> decode_gradients(Cursor& cursor, RecordNumbers numbers);

// Laid out like a dense call, but each gradient is a sparse one, as above. A table's record goes on
// with its row in the matrix of scalars, its flags and its salt. The kernel writes only some rows,
// so a table whose update is wanted has an operand of zeros from which the update starts. Any
// further operands only make XLA run the call after they are computed.
//
// With `may_be_parts`, a record goes on with the width of the whole table. If that is more than the
// width here, a flag for the first pass follows, and the table has one more operand: the two arrays
// of its `WholeRows`. The first pass has that as a result too.
std::vector<SparseCall> decode_steps(Cursor cursor, RecordNumbers numbers, std::string_view rule,
                                     bool every_row, bool may_be_parts);

template <class Binding>
auto bind_numbers(Binding&& binding) {
  return std::forward<Binding>(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<RecordNumbers>("numbers");
}

template <class Binding>
auto bind_steps(Binding&& binding) {
  return bind_numbers(std::forward<Binding>(binding))
      .template Attr<std::string_view>("rule")
      .template Attr<bool>("every_row");
}

}  // namespace jk

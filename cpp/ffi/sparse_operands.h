// As operands.h, for the sparse calls. The values of ids and indices are the kernels' to check.
//
// Each call serves many features or tables, and its attribute `numbers` has a record for each.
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

// A feature's own record is whether it is ragged, whether it is weighted, `first` and `step`. Its
// operands are the ids, the starts and ends if it is ragged, and any weights.
//
// Record of a group: its number of features, then their records. Operands of a feature: its table,
// then its own. Results of a group: the sums, and for each feature the members of its bags.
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

// As a dense call whose gradients are those above, and whose records go on with the row of scalars,
// the flags and the salt. It writes some rows, so an update needs an operand of zeros. Any further
// operands only make XLA run it after they are computed.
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

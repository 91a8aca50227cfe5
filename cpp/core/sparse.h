// The plain structs of the sparse kernels: see leaf.h.
#pragma once

#include <cstdint>

#include "core/leaf.h"

namespace jk {

enum class IdType : uint8_t { kInt32, kUint32, kInt64, kUint64 };

// The bags of one feature. Bag b holds the ids at the positions [starts[b], ends[b]). If `starts`
// is null, every bag has `slots` ids, and those of bag b begin at `b * slots`.
//
// The sums of several features lie side by side in one array, and so do their gradients. In that
// array, the sum of bag b begins at row `first + b * step`.
struct Bags {
  const void* ids;
  IdType id_type;
  int64_t positions;
  const float* weights;  // One for each position, or null.
  const int32_t* starts;
  const int32_t* ends;
  int64_t count, slots;
  int32_t first, step;
};

// The lengths of a ragged feature's bags. There are `runs` separate batches of `bags` bags. The
// bags of each batch share out `positions` ids, starting from position 0.
struct Lengths {
  const int32_t* lengths;
  int32_t* starts;  // Or null.
  int32_t* ends;
  int64_t runs, bags, positions;
};

struct BagCall {
  Bags bags;
  Stream table;
  int64_t table_rows, width;
  float* sums;
  int64_t stride;  // The elements in a row of `sums`. A bag's sum may fill several.
  int32_t* members;
};

// Where a table's ids go once they are sorted: the arrays of a SortedRows.
struct Entries {
  int32_t* rows;
  int32_t* sources;
  float* weights;  // Or null.
};

// As _SEGMENT in jaxopt_kernels/_tables/sorted_rows.py.
inline constexpr int64_t kSegment = 128;

// A sparse gradient, as a list of entries. Entry i takes the `width` elements of `values` that
// start at `sources[i] * stride`, multiplies them by weights[i], and adds them to the table's row
// rows[i]. `rows` ascends. Entries that are padding come last, and have the row `table_rows`.
struct SortedRows {
  const int32_t* rows;
  const int32_t* sources;
  const float* weights;  // Or null.
  int64_t entries;
  Stream values;
  int64_t stride, value_rows, table_rows, width;
  float* segment_sums;  // Scratch: a row for each whole segment.
};

// A device that has only some columns of a table needs to know three things about each whole row:
// whether it has a gradient, the sum that a row-wise rule measures, and the scales of the blocks
// that it shares with other devices. So the kernel runs twice. The first pass writes what this
// device's columns contribute, and the second is given the totals over all devices.
//
// A row's values are kept at an index that is called its *place*. That is the index of the row's
// first entry, or with `every_row` the number of the row.
struct WholeRows {
  float* touched;  // 1 or 0 for each place. Null if the table has whole rows.
  float* sums;
  int32_t width;
  bool is_first_pass;
};

struct SparseCall {
  int rule;
  bool every_row;  // Whether a row with no gradient takes a step too.
  SortedRows gradient;
  Leaf leaf;  // The whole table. Its own `gradient` is not used.
  WholeRows whole;
};

}  // namespace jk

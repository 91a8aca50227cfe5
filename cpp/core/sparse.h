// The plain structs of the sparse kernels: see leaf.h.
#pragma once

#include <cstdint>

#include "core/leaf.h"

namespace jk {

enum class IdType : uint8_t { kInt32, kUint32, kInt64, kUint64 };

// Bag b holds the ids at positions [starts[b], ends[b]), or without those its own `slots`.
// Several features' sums lie side by side in one array, and so do their gradients: there, bag b's
// begins at row `first + b * step`.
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

// The lengths of `runs` batches of `bags` each, which share out `positions` ids.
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

// A sparse gradient: entry i adds weights[i] times the `width` values from `sources[i] * stride` on
// to the row rows[i]. `rows` ascends, and padding comes last, as the row past the table.
struct SortedRows {
  const int32_t* rows;
  const int32_t* sources;
  const float* weights;  // Or null.
  int64_t entries;
  Stream values;
  int64_t stride, value_rows, table_rows, width;
  float* segment_sums;  // Scratch: a row for each whole segment.
};

// A device that has only some columns of a table needs to know three things of each whole row:
// whether it has a gradient, the sum that a row-wise rule measures, and the scales of shared
// blocks. So it takes two passes. The first writes its own parts of those, and the second gets the
// totals. Each is kept at the *place* of its row: that of the row's first entry, or with
// `every_row` the row's own number.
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

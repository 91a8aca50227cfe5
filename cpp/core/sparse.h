// The plain structs of the sparse kernels: see leaf.h.
#pragma once

#include <cstdint>

#include "core/leaf.h"

namespace jk {

enum class IdType : uint8_t { kInt32, kUint32, kInt64, kUint64 };

// Bag b holds the ids at positions [starts[b], ends[b]).
struct Bags {
  const void* ids;
  IdType id_type;
  int64_t positions;
  const float* weights;  // One for each position, or null.
  const int32_t* starts;
  const int32_t* ends;
  int64_t count;
};

struct BagCall {
  Bags bags;
  Stream table;
  int64_t table_rows, width;
  float* sums;
  int32_t* members;
};

// As _SEGMENT in jaxopt_kernels/_tables/sorted_rows.py.
inline constexpr int64_t kSegment = 128;

// A sparse gradient: entry i adds weights[i] * values[sources[i]] to the row rows[i].
// `rows` ascends, and padding comes last, as the row past the table.
struct SortedRows {
  const int32_t* rows;
  const int32_t* sources;
  const float* weights;  // Or null.
  int64_t entries;
  Stream values;
  int64_t value_rows, table_rows, width;
  float* segment_sums;  // Scratch: a row for each whole segment.
};

struct SparseCall {
  int rule;
  bool every_row;  // Whether a row with no gradient takes a step too.
  SortedRows gradient;
  Leaf leaf;  // The whole table. Its own `gradient` is not used.
};

}  // namespace jk

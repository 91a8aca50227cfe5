// Sorts the ids of a sparse gradient.
#pragma once

#include <cstdint>

#include "core/sparse.h"

namespace jk {

// Fills the arrays of a SortedRows, which have a place for each position. The sort is stable.
// Returns the largest id in any bag.
int64_t sort_ids(const Bags& bags, int64_t table_rows, int32_t* rows, int32_t* sources,
                 float* weights);

}  // namespace jk

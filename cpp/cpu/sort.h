// Sorts the ids of a sparse gradient.
#pragma once

#include <cstdint>
#include <vector>

#include "core/sparse.h"

namespace jk {

// `sorted` has a place for each position of each feature. The sort is stable. Returns the largest
// id in any bag.
int64_t sort_ids(const std::vector<Bags>& features, int64_t table_rows, Entries sorted);

}  // namespace jk

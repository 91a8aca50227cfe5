// Sorts the ids of a sparse gradient.
#pragma once

#include <cstdint>
#include <vector>

#include "core/sparse.h"

namespace jk {

// One of `count` equal stretches of a table's rows.
struct Stretch {
  int64_t number = 0, count = 1;
};

// Sorts the ids that fall in one stretch of rows, and writes them where they belong in the sorted
// list of all ids. So several threads can each take a stretch, and the result does not depend on
// how many do. `sorted` has an entry for each position of each feature. The sort is stable. Returns
// the largest id in any bag.
int64_t sort_ids(const std::vector<Bags>& features, int64_t table_rows, Entries sorted,
                 Stretch stretch = {});

}  // namespace jk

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

// Sorts the ids in one stretch into their places among all. So several threads can each take a
// stretch, and the result does not depend on how many do. `sorted` has a place for each position of
// each feature. The sort is stable. Returns the largest id in any bag.
int64_t sort_ids(const std::vector<Bags>& features, int64_t table_rows, Entries sorted,
                 Stretch stretch = {});

}  // namespace jk

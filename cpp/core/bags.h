// Sums the rows of a bag, for any team (see tile.h).
#pragma once

#include "core/rows.h"

namespace jk {
inline namespace JK_TARGET {

JK_INLINE int64_t id_at(const Bags& bags, int64_t position) {
  if (bags.id_type == IdType::kInt32) return static_cast<const int32_t*>(bags.ids)[position];
  if (bags.id_type == IdType::kUint32) return static_cast<const uint32_t*>(bags.ids)[position];
  const int64_t id = static_cast<const int64_t*>(bags.ids)[position];
  return bags.id_type == IdType::kUint64 && id < 0 ? INT64_MAX : id;
}

struct Positions {
  int64_t begin, end;
};

JK_INLINE Positions positions_of(const Bags& bags, int64_t bag) {
  if (bags.starts == nullptr) return {bag * bags.slots, (bag + 1) * bags.slots};
  return {bags.starts[bag] > 0 ? bags.starts[bag] : 0,
          bags.ends[bag] < bags.positions ? bags.ends[bag] : bags.positions};
}

JK_INLINE int32_t row_of_bag(const Bags& bags, int64_t bag) {
  return static_cast<int32_t>(bags.first + bag * bags.step);
}

// Turns the lengths of the bags [begin, end) into their start and end positions. `total` is the
// number of ids in the earlier bags, and the new total is returned. For example, the lengths 2, 3
// give the starts 0, 2 and the ends 2, 5. A negative length counts as 0, and no bag reaches past
// the last id.
JK_INLINE int64_t write_bounds(const Lengths& feature, int64_t begin, int64_t end, int64_t total) {
  const auto bound = [&] {
    return static_cast<int32_t>(total < feature.positions ? total : feature.positions);
  };
  for (int64_t bag = begin; bag < end; ++bag) {
    if (feature.starts != nullptr) feature.starts[bag] = bound();
    total += feature.lengths[bag] > 0 ? feature.lengths[bag] : 0;
    feature.ends[bag] = bound();
  }
  return total;
}

// Returns the largest id that this member of the team saw, so that the caller can report an id that
// is out of range.
template <class Team>
JK_INLINE int64_t sum_bag(const BagCall& call, int64_t bag) {
  // Prefetching this many rows ahead is enough to hide the latency of memory.
  constexpr int64_t kRowsAhead = 16;
  const Bags& bags = call.bags;
  const Positions positions = positions_of(bags, bag);
  const int64_t bytes = byte_width(call.table.dtype);
  int64_t largest = -1;
  for (int64_t column = 0; column < call.width; column += kTileWidth) {
    const int count = tile_count(call.width, column);
    Tile<Team> sum;
    clear<Team>(sum, count);
    const auto term = [&](int64_t position) {
      if constexpr (Team::kWaitsForEachRow) {
        const int64_t coming =
            position + kRowsAhead < bags.positions ? id_at(bags, position + kRowsAhead) : -1;
        if (is_below(coming, call.table_rows)) {
          Team::prefetch(
              static_cast<const char*>(call.table.in) + (coming * call.width + column) * bytes,
              count * bytes);
        }
      }
      const int64_t id = id_at(bags, position);
      if (id > largest) largest = id;
      return Term{is_below(id, call.table_rows) ? static_cast<int32_t>(id) : -1,
                  bags.weights != nullptr ? bags.weights[position] : 1.0F};
    };
    const int32_t members = Team::add_rows(sum, {call.table, call.width, column}, count,
                                           positions.begin, positions.end, term);
    write_tile<Team>(sum, {nullptr, call.sums, Dtype::kFloat32},
                     row_of_bag(bags, bag) * call.stride + column, count);
    if (Team::leads()) call.members[bag] = members;
  }
  return largest;
}

}  // namespace JK_TARGET
}  // namespace jk

// Runs the sparse kernels over a range of bags, segments, entries or rows.
#pragma once

#include "core/bags.h"
#include "core/rows.h"
#include "cpu/kernels/cpu_team.h"
#include "cpu/kernels/norm_loop.h"
#include "cpu/kernels/shared_tile.h"

namespace jk {
inline namespace JK_TARGET {

// Calls body(team), with a team of that very width for the usual ones. Narrow vectors have too few
// registers to gain.
template <class Body>
JK_INLINE void with_team(int64_t width, Body body) {
  if constexpr (kLanes >= 8) {
    if (width == 32) return body(ThreadTeam<32>{});
    if (width == 64) return body(ThreadTeam<64>{});
    if (width == 128) return body(ThreadTeam<128>{});
  }
  return body(CpuTeam{});
}

// `call` comes by value, for the reason given at step_pairs in dense_loop.h.
template <class Team>
static int64_t sum_bags_as(Team /*team*/, BagCall call, int64_t begin, int64_t end) {
  if constexpr (Team::kFull) call.width = Team::kVectors * kLanes;
  int64_t largest = -1;
  for (int64_t bag = begin; bag < end; ++bag) {
    const int64_t own = sum_bag<Team>(call, bag);
    if (own > largest) largest = own;
  }
  return largest;
}

static int64_t sum_bags(const BagCall& call, int64_t begin, int64_t end) {
  int64_t largest = -1;
  with_team(call.width, [&](auto team) { largest = sum_bags_as(team, call, begin, end); });
  return largest;
}

static void sum_segments(const SortedRows& rows, int64_t begin, int64_t end) {
  for (int64_t segment = begin; segment < end; ++segment) sum_segment<CpuTeam>(rows, segment);
}

// Walks the runs that start in a range of entries; or, for `every_row`, a range of rows.
class Runs {
 public:
  JK_INLINE Runs(const SortedRows& rows, int64_t begin, int64_t end, bool every_row)
      : s_(rows),
        end_(end),
        every_row_(every_row),
        seen_(begin),
        run_{begin - 1, 0, every_row ? first_entry_from<CpuTeam>(rows, begin) : begin} {}

  [[nodiscard]] JK_INLINE Run current() const { return run_; }

  // Returns false at the end. Shows look_ahead each row a little before its turn.
  template <class LookAhead>
  JK_INLINE bool advance(LookAhead look_ahead) {
    if (every_row_) {
      run_ = {run_.row + 1, run_.end, end_of_run<CpuTeam>(s_, run_.row + 1, run_.end)};
      return run_.row < end_;
    }
    do {
      if (run_.end >= end_) return false;
      run_ = {s_.rows[run_.end], run_.end, end_of_run<CpuTeam>(s_, s_.rows[run_.end], run_.end)};
    } while (!starts_run(s_, run_.begin));
    if (seen_ < run_.end) seen_ = run_.end;
    for (; seen_ < run_.end + kEntriesAhead && seen_ < end_; ++seen_) {
      if (starts_run(s_, seen_)) look_ahead(s_.rows[seen_]);
      if (!is_below(s_.sources[seen_], s_.value_rows)) continue;
      const int64_t bytes = byte_width(s_.values.dtype);
      CpuTeam::prefetch(
          static_cast<const char*>(s_.values.in) + s_.sources[seen_] * s_.stride * bytes,
          tile_count(s_.width, 0) * bytes);
    }
    return true;
  }

 private:
  static constexpr int64_t kEntriesAhead = 16;
  const SortedRows& s_;
  int64_t end_;
  bool every_row_;
  int64_t seen_;
  Run run_;
};

static double sum_row_squares(const SortedRows& shared, int64_t begin, int64_t end) {
  const SortedRows rows = shared;
  SquareSums sums;
  for (Runs runs(rows, begin, end, false); runs.advance([](int64_t /*row*/) {});) {
    for (int64_t column = 0; column < rows.width; column += kTileWidth) {
      Tile<CpuTeam> tile;
      const int count = tile_count(rows.width, column);
      merge<CpuTeam>(tile, rows, runs.current(), {column, count}, 1.0F);
      sums.add(tile, count);
    }
  }
  return sums.total();
}

template <class Rule, template <class> class Stored, class Team>
static void step_rows_as(Team /*team*/, SparseCall call, int64_t begin, int64_t end) {
  if constexpr (Team::kFull) call.gradient.width = Team::kVectors * kLanes;
  const SortedRows& s = call.gradient;
  const auto factor = load_scalars<float>(call.leaf.scalars);
  const auto rule = load_scalars<Rule>(call.leaf.scalars + 1);
  const auto look_ahead = [&](int64_t row) { prefetch_stored_row<CpuTeam, Rule>(call, row); };
  for (Runs runs(s, begin, end, call.every_row); runs.advance(look_ahead);)
    step_row<Team, Stored>(rule, factor, call, runs.current());
}

// The range is of entries, or of the table's rows if the call steps every row.
template <class Rule>
static void step_rows(const SparseCall& call, int64_t begin, int64_t end) {
  if (is_set(call.leaf.skip)) return;
  if (call.leaf.precise) {
    step_rows_as<Rule, SharedTile>(CpuTeam{}, call, begin, end);
    return;
  }
  // The other rules have whole rows of state, and wait on memory in any case.
  if constexpr (kIsRowwise<Rule>) {
    with_team(call.gradient.width,
              [&](auto team) { step_rows_as<Rule, PlainTile>(team, call, begin, end); });
  } else {
    step_rows_as<Rule, PlainTile>(CpuTeam{}, call, begin, end);
  }
}

}  // namespace JK_TARGET
}  // namespace jk

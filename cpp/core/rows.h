// Merges the entries of a sparse gradient and steps the table's rows, for any team (see tile.h).
//
// The entries are sorted by row, and those of one row are called a run. A run is summed in order,
// with one exception. The list of all entries is cut into segments of kSegment, and a segment that
// lies wholly inside a run is summed first, by itself. So many teams can share the work for one
// very frequent id, and the result does not depend on how many do.
#pragma once

#include <type_traits>

#include "core/sparse.h"
#include "core/storage.h"

namespace jk {
inline namespace JK_TARGET {

// The kernels trust no index that they read from memory.
JK_INLINE bool is_below(int64_t index, int64_t limit) { return index >= 0 && index < limit; }

JK_INLINE bool starts_run(const SortedRows& s, int64_t entry) {
  return is_below(s.rows[entry], s.table_rows) &&
         (entry == 0 || s.rows[entry - 1] != s.rows[entry]);
}

// Returns the first entry at or after `entry` that does not belong to `row`.
template <class Team>
JK_INLINE int64_t end_of_run(const SortedRows& s, int64_t row, int64_t entry) {
  return Team::search(entry, s.entries, [&](int64_t i) { return s.rows[i] == row; });
}

template <class Team>
JK_INLINE int64_t first_entry_from(const SortedRows& s, int64_t row) {
  return Team::search(0, s.entries, [&](int64_t i) { return s.rows[i] < row; });
}

template <class Team>
JK_INLINE void add_entries(Tile<Team>& sum, const SortedRows& s, int64_t begin, int64_t end,
                           int64_t column, int count) {
  Team::add_rows(sum, {s.values, s.stride, column}, count, begin, end, [&](int64_t entry) {
    const int32_t source = s.sources[entry];
    return Term{is_below(source, s.value_rows) ? source : -1,
                s.weights != nullptr ? s.weights[entry] : 1.0F};
  });
}

// Sums a segment into `segment_sums` if all its entries belong to one row. This must run for every
// whole segment before any row is merged.
template <class Team>
JK_INLINE void sum_segment(const SortedRows& s, int64_t segment) {
  const int64_t begin = segment * kSegment;
  if (!is_below(s.rows[begin], s.table_rows) || s.rows[begin] != s.rows[begin + kSegment - 1])
    return;
  for (int64_t column = 0; column < s.width; column += kTileWidth) {
    const int count = tile_count(s.width, column);
    Tile<Team> sum;
    clear<Team>(sum, count);
    add_entries<Team>(sum, s, begin, begin + kSegment, column, count);
    write_tile<Team>(sum, {nullptr, s.segment_sums, Dtype::kFloat32}, segment * s.width + column,
                     count);
  }
}

struct Run {
  int64_t row, begin, end;
};

template <class Team>
JK_INLINE void merge(Tile<Team>& sum, const SortedRows& s, Run run, Span span, float factor) {
  const int64_t column = span.column;
  const int count = span.count;
  clear<Team>(sum, count);
  // The loop runs at most three times: for the entries before the run's whole segments, for the
  // sums of those segments, and for the entries after them.
  for (int64_t entry = run.begin; entry < run.end;) {
    const int64_t segment = entry / kSegment;
    const int64_t last = run.end / kSegment;
    if (entry % kSegment == 0 && segment < last) {
      const Columns sums{{s.segment_sums, nullptr, Dtype::kFloat32}, s.width, column};
      Team::add_rows(sum, sums, count, segment, last,
                     [](int64_t i) { return Term{static_cast<int32_t>(i), 1.0F}; });
      entry = last * kSegment;
    } else {
      const int64_t next = segment < last ? (segment + 1) * kSegment : run.end;
      add_entries<Team>(sum, s, entry, next, column, count);
      entry = next;
    }
  }
  JK_UNROLL
  for (int k = 0; k < Team::vectors(count); ++k) sum[k] *= factor;
}

// A row's merged gradient, a tile at a time. A row of one tile is merged only once.
template <class Team>
class RowGradient {
 public:
  JK_INLINE RowGradient(const SortedRows& rows, Run run, float factor)
      : rows_(rows), run_(run), factor_(factor) {}

  JK_INLINE Tile<Team>& at(Span span) {
    if (!is_merged_ || span.column != span_.column || span.count != span_.count)
      merge<Team>(tile_, rows_, run_, span, factor_);
    span_ = span;
    is_merged_ = true;
    return tile_;
  }

 private:
  const SortedRows& rows_;
  Run run_;
  float factor_;
  bool is_merged_ = false;
  Span span_{};
  Tile<Team> tile_;
};

// Steps one row with a row-wise rule. `sum` is null if this device has all of the table's columns.
// Otherwise it points to this row's element of `WholeRows::sums`.
template <class Team, template <class> class Stored, class Rule>
JK_INLINE void step_rowwise(const Rule& rule, const SparseCall& call, int64_t row,
                            RowGradient<Team>& gradient, float* sum) {
  const Leaf& leaf = call.leaf;
  const int64_t width = call.gradient.width;
  float accumulator = static_cast<const float*>(leaf.state[0].in)[row];
  typename Team::V sums[Team::kSums] = {};
  const auto measure = [&](const Tile<Team>& g, const Tile<Team>& p, int count) {
    JK_UNROLL
    for (int k = 0; k < Team::vectors(count); k += Team::kSums) {
      for (int i = 0; i < Team::kSums; ++i) sums[i] += rule.measure(g[k + i], p[k + i]);
    }
  };
  // The loop measures the row's tiles from last to first (turn <= 0), and then steps them from
  // first to last (turn >= 0). So the first tile, which is often the only one, is read once for
  // both.
  float rate = 0;
  const int64_t last = (width - 1) / kTileWidth * kTileWidth;
  for (int64_t turn = -last; turn <= last; turn += kTileWidth) {
    const int64_t column = turn < 0 ? -turn : turn;
    const int count = tile_count(width, column);
    Tile<Team>& g = gradient.at({column, count});
    Stored<Team> stored(leaf, row * width + column, count);  // NOLINT(misc-const-correctness)
    Tile<Team> p;
    stored.read_param(p);
    if (turn <= 0) measure(g, p, count);
    if (turn < 0) continue;
    if (turn == 0) {
      const float total = Team::total(sums);
      if (sum != nullptr && call.whole.is_first_pass) {
        if (Team::leads()) *sum = total;
        return;
      }
      const int64_t whole_width = sum != nullptr ? call.whole.width : width;
      rate = rule.advance((sum != nullptr ? *sum : total) / static_cast<float>(whole_width),
                          accumulator);
      Team::sync();  // Every member has read the old accumulator.
      if (Team::leads()) static_cast<float*>(leaf.state[0].out)[row] = accumulator;
    }
    JK_UNROLL
    for (int k = 0; k < Team::vectors(count); ++k) {
      g[k] = rule.step(g[k], p[k], rate);
      stored.draw_noise(k);
    }
    stored.apply(p, g);
  }
}

// Prefetches at most a tile's worth of a row. In a longer row, the hardware's prefetcher takes
// over.
template <class Team>
JK_INLINE void prefetch_row(const Stream& stream, int64_t row, int64_t width) {
  if (stream.in == nullptr) return;
  const int64_t count =
      is_packed(stream.dtype) ? (width + kCodesPerWord - 1) / kCodesPerWord : width;
  const int64_t bytes = byte_width(stream.dtype);
  Team::prefetch(static_cast<const char*>(stream.in) + row * count * bytes,
                 tile_count(count, 0) * bytes);
}

// Prefetches what `step_row` reads of a row: its parameter, its remainder and its slots.
template <class Team, class Rule>
JK_INLINE void prefetch_stored_row(const SparseCall& call, int64_t row) {
  const int64_t width = call.gradient.width;
  prefetch_row<Team>(call.leaf.param, row, width);
  prefetch_row<Team>(call.leaf.remainder, row, width);
  JK_UNROLL
  for (int slot = 0; slot < Rule::kSlots; ++slot)
    prefetch_row<Team>(call.leaf.state[slot], row, kIsRowwise<Rule> ? 1 : width);
}

template <class Team, template <class> class Stored, class Rule>
JK_INLINE void step_row(const Rule& rule, float factor, const SparseCall& call, Run run) {
  const int64_t width = call.gradient.width;
  RowGradient<Team> gradient(call.gradient, run, factor);
  // A table of which this device has only some columns is always marked as precise. So the branches
  // for that case are compiled out of the plain kernels.
  constexpr bool kIsPlain = std::is_same_v<Stored<Team>, PlainTile<Team>>;
  const bool is_part = !kIsPlain && call.whole.touched != nullptr;
  const bool is_first_pass = is_part && call.whole.is_first_pass;
  const int64_t place = call.every_row ? run.row : run.begin;
  bool touched = call.every_row || (is_part && !is_first_pass && call.whole.touched[place] != 0.0F);
  for (int64_t column = 0; column < width && !touched; column += kTileWidth) {
    const int count = tile_count(width, column);
    touched = Team::any(gradient.at({column, count}), count);
  }
  if (is_first_pass && Team::leads()) call.whole.touched[place] = touched ? 1.0F : 0.0F;
  if (!touched && !is_first_pass) return;

  if constexpr (kIsRowwise<Rule>) {
    step_rowwise<Team, Stored>(rule, call, run.row, gradient,
                               is_part ? call.whole.sums + place : nullptr);
  } else if (!is_first_pass || call.leaf.sharing == Sharing::kFindsScales) {
    const int shift = is_part ? shift_of(call.leaf) : 0;
    for (int64_t block = 0; block * kTileWidth < width + shift; ++block) {
      const Span span = span_of(block, width, shift);
      step_tile<Team, Stored>(rule, call.leaf, run.row * width + span.column, span.count,
                              gradient.at(span), {}, is_part ? place - run.row : 0);
    }
  }
}

}  // namespace JK_TARGET
}  // namespace jk

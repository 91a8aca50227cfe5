// Walks the runs of a sparse gradient (see core/rows.h) a few at a time.
#pragma once

#include "core/rows.h"
#include "cpu/kernels/cpu_team.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

// The runs that start in a stretch of entries.
class Runs {
 public:
  static constexpr int64_t kMostEntries = 2048;

  // The loop has no branch on the data, which a CPU would often guess wrong.
  JK_INLINE Runs(const SortedRows& s, int64_t begin, int64_t end) : rows_(s.rows) {
    int32_t previous = begin > 0 ? s.rows[begin - 1] : -1;
    if (s.rows[end - 1] == previous) return;  // All are in the middle of one long run.
    for (int64_t entry = begin; entry < end; ++entry) {
      starts_[count_] = entry;
      count_ += s.rows[entry] != previous;
      previous = s.rows[entry];
    }
    starts_[count_] = end_of_run<CpuTeam>(s, previous, end);
  }

  [[nodiscard]] JK_INLINE int count() const { return count_; }
  JK_INLINE Run operator[](int i) const { return {rows_[starts_[i]], starts_[i], starts_[i + 1]}; }

 private:
  const int32_t* rows_;
  int count_ = 0;
  int64_t starts_[kMostEntries + 1];
};

// Prefetches the gradient's values for only the first few entries of the range. In a long run, the
// loads overlap each other without help.
JK_INLINE void prefetch_values(const SortedRows& s, int64_t begin, int64_t end) {
  constexpr int64_t kMost = 16;
  const int64_t bytes = byte_width(s.values.dtype);
  for (int64_t entry = begin; entry < end && entry < begin + kMost; ++entry) {
    if (!is_below(s.sources[entry], s.value_rows)) continue;
    CpuTeam::prefetch(static_cast<const char*>(s.values.in) + s.sources[entry] * s.stride * bytes,
                      tile_count(s.width, 0) * bytes);
  }
}

// Calls visit(runs, count) on the runs of the table's rows that start in the range of entries.
//
// Each row is passed to `find_page` kFar rows before it is visited, and to `prefetch` kNear rows
// before. There are two stages because most rows of a large table are on a page whose address the
// CPU must first translate (a TLB miss). A prefetch waits for that, so the translations overlap
// only if a tight loop asks for just one cache line of each row.
template <int kRunsInBatch, class FindPage, class Prefetch, class Visit>
JK_INLINE void for_each_batch(const SortedRows& s, int64_t begin, int64_t end, FindPage find_page,
                              Prefetch prefetch, Visit visit) {
  constexpr int kFar = 16;
  constexpr int kNear = 8;
  for (; begin < end; begin += Runs::kMostEntries) {
    const Runs runs(s, begin, end - begin < Runs::kMostEntries ? end : begin + Runs::kMostEntries);
    const auto each_row = [&](int first, auto body) __attribute__((always_inline)) {
      for (int i = first; i >= 0 && i < first + kRunsInBatch && i < runs.count(); ++i) {
        if (is_below(runs[i].row, s.table_rows)) body(runs[i]);
      }
    };
    for (int first = -kFar; first < runs.count(); first += kRunsInBatch) {
      each_row(first + kFar, [&](Run run) { find_page(run.row); });
      const int next = first + kNear;
      each_row(next, [&](Run run) { prefetch(run.row); });
      if (next >= 0 && next < runs.count()) {
        const int after = next + kRunsInBatch < runs.count() ? next + kRunsInBatch : runs.count();
        prefetch_values(s, runs[next].begin, runs[after - 1].end);
      }
      Run batch[kRunsInBatch];
      int count = 0;
      each_row(first, [&](Run run) { batch[count++] = run; });
      visit(batch, count);
    }
  }
}

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

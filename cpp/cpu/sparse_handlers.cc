// The CPU's custom calls for embedding tables.
#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "core/bags.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/parallel.h"
#include "cpu/sort.h"
#include "ffi/handlers.h"
#include "ffi/one_table.h"
#include "ffi/sparse_operands.h"

namespace jk {
namespace {

// Prints a warning, the first time only. Bad data never fails a step, because an error would
// destroy the user's donated state.
void report_once(std::atomic<bool>& reported, const char* what, int64_t value, const char* range,
                 int64_t limit) {
  if (reported.exchange(true)) return;
  std::fprintf(
      stderr,
      "jaxopt_kernels: %s %" PRId64 " is out of range, with %" PRId64
      " %s. What is out of range is "
      "skipped like padding. This is said once; jax.experimental.checkify makes it an error.\n",
      what, value, limit, range);
}

void report_id(int64_t largest, int64_t table_rows) {
  static std::atomic<bool> reported{false};
  if (largest >= table_rows)
    report_once(reported, "the id", largest, "rows in the table", table_rows);
}

struct Range {
  size_t table;
  int64_t begin, end;
};

// Cuts the work items of many tables, such as bags or entries, into ranges. Small ranges are
// gathered into one task, so that each task is worth waking a thread for. The cuts depend on the
// sizes alone, never on the number of threads.
class Ranges {
 public:
  // Adds the ranges of the next table; tables are numbered in the order of these calls. The table
  // has `items` work items, each of which costs about as much as `rows_per_item` rows of `width`
  // elements.
  void add(int64_t items, int64_t rows_per_item, int64_t width) {
    const int64_t cost = std::max(width, kCheapestRow) * std::max<int64_t>(rows_per_item, 1);
    const int64_t step = std::max<int64_t>(kElements / cost, 1);
    for (int64_t begin = 0; begin < items; begin += step) {
      if (filled_ >= kElements / 2) {
        task_starts_.push_back(ranges_.size());
        filled_ = 0;
      }
      ranges_.push_back({tables_, begin, std::min(begin + step, items)});
      filled_ += (ranges_.back().end - begin) * cost;
    }
    ++tables_;
  }

  [[nodiscard]] size_t size() const { return ranges_.size(); }

  // Calls visit(number, range) for each range, in parallel. `number` is its index among all ranges.
  template <class Visit>
  void run(ffi::ThreadPool& pool, Visit visit) const {
    parallel_for(pool, static_cast<int64_t>(task_starts_.size()), [&](size_t task) {
      const size_t end = task + 1 < task_starts_.size() ? task_starts_[task + 1] : size();
      for (size_t i = task_starts_[task]; i < end; ++i) visit(i, ranges_[i]);
    });
  }

 private:
  static constexpr int64_t kElements = int64_t{1} << 17;
  static constexpr int64_t kCheapestRow = 64;  // A narrower row still costs its cache misses.
  std::vector<Range> ranges_;
  std::vector<size_t> task_starts_{0};
  size_t tables_ = 0;
  int64_t filled_ = 0;
};

void prepare_new_results(ffi::RemainingRets results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(i);
    prepare_new_memory(buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes()));
  }
}

void find_bounds(const Lengths& feature) {
  static std::atomic<bool> reported{false};
  for (int64_t begin = 0; begin < feature.runs * feature.bags; begin += feature.bags) {
    const int32_t least =
        *std::min_element(feature.lengths + begin, feature.lengths + begin + feature.bags);
    if (least < 0) report_once(reported, "the bag length", least, "ids", feature.positions);
    const int64_t total = write_bounds(feature, begin, begin + feature.bags, 0);
    if (total > feature.positions)
      report_once(reported, "the sum of the bag lengths", total, "ids", feature.positions);
  }
}

ffi::Error feature_bounds(ffi::RemainingArgs operands, ffi::RemainingRets results,
                          RecordNumbers numbers) {
  return catching_errors([&] {
    for (const Lengths& feature : decode_lengths({operands, results}, numbers))
      find_bounds(feature);
  });
}

ffi::Error feature_sums(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, RecordNumbers numbers) {
  return catching_errors([&] {
    const std::vector<BagCall> calls = decode_sums({operands, results}, numbers);
    Ranges ranges;
    for (const BagCall& call : calls)
      ranges.add(call.bags.count, call.bags.positions / call.bags.count, call.width);
    prepare_new_results(results);
    ranges.run(pool, [&](size_t /*number*/, Range range) {
      const BagCall& call = calls[range.table];
      report_id(active_kernels().sum_bags(call, range.begin, range.end), call.table_rows);
    });
  });
}

// How many threads sort one table. It gets several only if it has several threads' share of all the
// ids. Each of those threads reads all of the table's ids, so more than a few would gain little.
int64_t stretches_for(int64_t positions, int64_t all_positions, int64_t threads) {
  constexpr int64_t kLeastPositions = 8192;
  constexpr int64_t kMostStretches = 4;
  if (positions < kLeastPositions) return 1;
  return std::clamp<int64_t>(positions * threads / all_positions, 1, kMostStretches);
}

ffi::Error table_sort(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      RecordNumbers numbers) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    const std::vector<Unsorted> tables = decode_unsorted(cursor, numbers);
    std::vector<Entries> sorted;
    int64_t all_positions = 0;
    for (const Unsorted& table : tables) {
      sorted.push_back(decode_entries(cursor, table.positions, table.weighted));
      all_positions += table.positions;
    }
    std::vector<int64_t> stretches;
    Ranges ranges;
    for (const Unsorted& table : tables) {
      stretches.push_back(stretches_for(table.positions, all_positions, pool.num_threads()));
      ranges.add(stretches.back(), table.positions / 4, 1);
    }
    cursor.finish_results();
    prepare_new_results(results);
    std::atomic<bool> has_memory{true};
    ranges.run(pool, [&](size_t /*number*/, Range range) {
      const Unsorted& table = tables[range.table];
      try {
        for (int64_t number = range.begin; number < range.end; ++number) {
          const Stretch stretch{number, stretches[range.table]};
          report_id(sort_ids(table.features, table.table_rows, sorted[range.table], stretch),
                    table.table_rows);
        }
      } catch (const std::bad_alloc&) {  // No exception may leave a thread of the pool.
        has_memory = false;
      }
    });
    if (!has_memory) throw std::bad_alloc();
  });
}

void sum_segments(ffi::ThreadPool& pool, const std::vector<SortedRows>& gradients) {
  Ranges ranges;
  // A segment is summed only if it lies within one run. Most do not, and cost next to nothing, so a
  // segment counts as an eighth of its rows.
  for (const SortedRows& s : gradients) ranges.add(s.entries / kSegment, kSegment / 8, s.width);
  ranges.run(pool, [&](size_t /*number*/, Range range) {
    active_kernels().sum_segments(gradients[range.table], range.begin, range.end);
  });
}

ffi::Error table_norm(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      RecordNumbers numbers) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    const std::vector<SortedRows> gradients = decode_gradients(cursor, numbers);
    float* norm = data_of<ffi::F32>(cursor.result(), 1);
    cursor.finish_results();
    sum_segments(pool, gradients);
    Ranges ranges;
    for (const SortedRows& s : gradients) ranges.add(s.entries, 1, s.width);
    std::vector<double> sums(ranges.size());
    ranges.run(pool, [&](size_t number, Range range) {
      sums[number] =
          active_kernels().sum_row_squares(gradients[range.table], range.begin, range.end);
    });
    *norm = saturated(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)));
  });
}

template <bool kMayBeParts>
ffi::Error table_step(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      RecordNumbers numbers, std::string_view rule, bool every_row) {
  return catching_errors([&] {
    const std::vector<SparseCall> calls =
        decode_steps({operands, results}, numbers, rule, every_row, kMayBeParts);
    std::vector<SortedRows> gradients;
    Ranges ranges;
    for (const SparseCall& call : calls) {
      const SortedRows& s = gradients.emplace_back(call.gradient);
      ranges.add(every_row ? s.table_rows : s.entries, 1, s.width);
    }
    sum_segments(pool, gradients);
    ranges.run(pool, [&](size_t /*number*/, Range range) {
      const SparseCall& call = calls[range.table];
      active_kernels().sparse[call.rule](call, range.begin, range.end);
    });
  });
}

XLA_FFI_DEFINE_HANDLER(kFeatureBounds, feature_bounds, bind_numbers(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kFeatureSums, feature_sums, bind_numbers(with_pool()));
XLA_FFI_DEFINE_HANDLER(kTableSort, table_sort, bind_numbers(with_pool()));
XLA_FFI_DEFINE_HANDLER(kTableNorm, table_norm, bind_numbers(with_pool()));
XLA_FFI_DEFINE_HANDLER(kTableStep, table_step<false>, bind_steps(with_pool()));
XLA_FFI_DEFINE_HANDLER(kColumnStep, table_step<true>, bind_steps(with_pool()));

// The rest serve exported programs: see ffi/one_table.h.
ffi::Error bag_ends(ffi::AnyBuffer lengths, ffi::Result<ffi::AnyBuffer> ends, int64_t positions) {
  return catching_errors([&] {
    const int64_t size = size_of(lengths);
    require(lengths.dimensions().size() > 0 && size > 0, "the lengths are empty or have no axis");
    require(positions >= 0 && positions <= INT32_MAX, "there are too many ids or bags");
    const int64_t bags = lengths.dimensions().back();
    find_bounds({data_of<ffi::S32>(lengths, size), nullptr, data_of<ffi::S32>(*ends, size),
                 size / bags, bags, positions});
  });
}

XLA_FFI_DEFINE_HANDLER(
    kBagEnds, bag_ends,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<int64_t>("positions"));
XLA_FFI_DEFINE_HANDLER(kBagSums, (one_table::bag_sums<feature_sums, ffi::ThreadPool>),
                       one_table::bind_bags(with_pool()));
XLA_FFI_DEFINE_HANDLER(kSortRows, (one_table::sort_rows<table_sort, ffi::ThreadPool>),
                       one_table::bind_rows(with_pool()));
XLA_FFI_DEFINE_HANDLER(kSparseNorm, (one_table::sparse_norm<table_norm, ffi::ThreadPool>),
                       one_table::bind_rows(with_pool()));
XLA_FFI_DEFINE_HANDLER(kSparseStep, (one_table::sparse_step<table_step<false>, ffi::ThreadPool>),
                       one_table::bind_sparse(with_pool()));

}  // namespace

std::vector<NamedHandler> sparse_handlers() {
  return {{"feature_bounds", kFeatureBounds},
          {"feature_sums", kFeatureSums},
          {"table_sort", kTableSort},
          {"table_norm", kTableNorm},
          {"table_step", kTableStep},
          {"column_step", kColumnStep},
          {"bag_ends", kBagEnds},
          {"bag_sums", kBagSums},
          {"sort_rows", kSortRows},
          {"sparse_norm", kSparseNorm},
          {"sparse_step", kSparseStep}};
}

}  // namespace jk

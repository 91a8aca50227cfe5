// The CPU's custom calls for embedding tables.
#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "core/tile.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/sort.h"
#include "ffi/handlers.h"
#include "ffi/sparse_operands.h"

namespace jk {
namespace {

// Bad data never fails a step, since that would cost the user the donated state.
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

// Cuts `count` items into ranges, each of about as many elements as repay waking a thread.
class Ranges {
 public:
  Ranges(int64_t count, int64_t rows_per_item, int64_t width)
      : count_(count),
        step_(std::max<int64_t>(
            kElements / std::max(width, kCheapestRow) / std::max<int64_t>(rows_per_item, 1), 1)) {}

  [[nodiscard]] int64_t size() const { return (count_ + step_ - 1) / step_; }

  template <class Visit>
  void run(ffi::ThreadPool& pool, Visit visit) const {
    parallel_for(pool, size(),
                 [&](int64_t i) { visit(i, i * step_, std::min((i + 1) * step_, count_)); });
  }

 private:
  static constexpr int64_t kElements = int64_t{1} << 17;
  static constexpr int64_t kCheapestRow = 64;  // A narrower row still costs its cache misses.
  int64_t count_, step_;
};

ffi::Error bag_ends(ffi::AnyBuffer lengths, ffi::Result<ffi::AnyBuffer> ends, int64_t positions) {
  static std::atomic<bool> reported{false};
  return catching_errors([&] {
    require(lengths.dimensions().size() > 0, "the lengths have no axis");
    require(positions >= 0 && positions <= INT32_MAX, "there are too many ids or bags");
    const int64_t count = size_of(lengths);
    const int32_t* in = data_of<ffi::S32>(lengths, count);
    int32_t* out = data_of<ffi::S32>(*ends, count);
    const int64_t bags = lengths.dimensions().back();
    for (int64_t first = 0; first < count; first += bags) {
      int64_t total = 0;
      for (int64_t i = first; i < first + bags; ++i) {
        if (in[i] < 0) report_once(reported, "the bag length", in[i], "ids", positions);
        total += std::max(in[i], 0);
        out[i] = static_cast<int32_t>(std::min(total, positions));
      }
      if (total > positions)
        report_once(reported, "the sum of the bag lengths", total, "ids", positions);
    }
  });
}

ffi::Error bag_sums(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    bool weighted) {
  return catching_errors([&] {
    const BagCall call = decode_bag_sums({operands, results}, weighted);
    const Ranges ranges(call.bags.count,
                        call.bags.positions / std::max<int64_t>(call.bags.count, 1), call.width);
    ranges.run(pool, [&](int64_t /*range*/, int64_t begin, int64_t end) {
      report_id(active_kernels().sum_bags(call, begin, end), call.table_rows);
    });
  });
}

ffi::Error sort_rows(ffi::RemainingArgs operands, ffi::RemainingRets results, bool weighted,
                     int64_t table_rows) {
  return catching_errors([&] {
    require(table_rows > 0 && table_rows <= INT32_MAX, "the table has too few or too many rows");
    Cursor cursor(operands, results);
    const Bags bags = decode_bags(cursor, weighted);
    int32_t* rows = data_of<ffi::S32>(cursor.result(), bags.positions);
    int32_t* sources = data_of<ffi::S32>(cursor.result(), bags.positions);
    float* weights = weighted ? data_of<ffi::F32>(cursor.result(), bags.positions) : nullptr;
    cursor.finish_results();
    report_id(sort_ids(bags, table_rows, rows, sources, weights), table_rows);
  });
}

void sum_segments(ffi::ThreadPool& pool, const SortedRows& rows) {
  // Most segments are not within one run, and cost next to nothing.
  Ranges(rows.entries / kSegment, kSegment / 8, rows.width)
      .run(pool, [&](int64_t /*range*/, int64_t begin, int64_t end) {
        active_kernels().sum_segments(rows, begin, end);
      });
}

ffi::Error sparse_norm(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, bool weighted, int64_t table_rows) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    const SortedRows rows = decode_sorted_rows(cursor, table_rows, weighted);
    float* norm = data_of<ffi::F32>(cursor.result(), 1);
    cursor.finish_operands();
    cursor.finish_results();
    sum_segments(pool, rows);
    const Ranges ranges(rows.entries, 1, rows.width);
    std::vector<double> sums(ranges.size());
    ranges.run(pool, [&](int64_t range, int64_t begin, int64_t end) {
      sums[range] = active_kernels().sum_row_squares(rows, begin, end);
    });
    *norm = saturated(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)));
  });
}

ffi::Error sparse_step(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, bool weighted, int64_t table_rows,
                       std::string_view rule, int32_t row, int32_t flags, uint32_t salt,
                       bool every_row) {
  return catching_errors([&] {
    const SparseCall call = decode_sparse({operands, results}, rule, {row, flags, salt}, table_rows,
                                          weighted, every_row);
    sum_segments(pool, call.gradient);
    const Ranges ranges(every_row ? table_rows : call.gradient.entries, 1, call.gradient.width);
    ranges.run(pool, [&](int64_t /*range*/, int64_t begin, int64_t end) {
      active_kernels().sparse[call.rule](call, begin, end);
    });
  });
}

XLA_FFI_DEFINE_HANDLER(
    kBagEnds, bag_ends,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<int64_t>("positions"));
XLA_FFI_DEFINE_HANDLER(kBagSums, bag_sums, bind_bags(with_pool()));
XLA_FFI_DEFINE_HANDLER(kSortRows, sort_rows, bind_rows(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kSparseNorm, sparse_norm, bind_rows(with_pool()));
XLA_FFI_DEFINE_HANDLER(kSparseStep, sparse_step, bind_sparse(with_pool()));

}  // namespace

std::vector<NamedHandler> sparse_handlers() {
  return {{"bag_ends", kBagEnds},
          {"bag_sums", kBagSums},
          {"sort_rows", kSortRows},
          {"sparse_norm", kSparseNorm},
          {"sparse_step", kSparseStep}};
}

}  // namespace jk

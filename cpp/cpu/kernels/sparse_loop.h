// Runs the sparse kernels over a range of bags, segments, entries or rows.
#pragma once

#include "core/bags.h"
#include "core/rows.h"
#include "cpu/kernels/cpu_team.h"
#include "cpu/kernels/norm_loop.h"
#include "cpu/kernels/run_batches.h"
#include "cpu/kernels/shared_tile.h"

namespace jk {
inline namespace JK_TARGET {

// Calls body(team). For the usual widths, the team has that width as a constant, so a row can stay
// in registers. Instruction sets with narrow vectors have too little room in their registers to
// gain from that.
template <class Body>
JK_INLINE void with_team(int64_t width, Body body) {
  if constexpr (kLanes >= 8) {
    if (width == 32) return body(ThreadTeam<32>{});
    if (width == 64) return body(ThreadTeam<64>{});
    if (width == 128) return body(ThreadTeam<128>{});
  }
  return body(CpuTeam{});
}

// Makes the CPU look up the row's page: see for_each_batch. Packed codes are left out.
JK_INLINE void prefetch_row_start(const Stream& stream, int64_t row, int64_t width) {
  if (stream.in == nullptr || is_packed(stream.dtype)) return;
  prefetch_line(reinterpret_cast<intptr_t>(stream.in) + row * width * byte_width(stream.dtype));
}

// `call` comes by value, for the reason given at step_pairs in dense_loop.h.
template <class Team>
static int64_t sum_bags_as(Team /*team*/, BagCall call, int64_t begin, int64_t end) {
  if constexpr (Team::kFull) call.width = Team::kVectors * kLanes;
  constexpr int64_t kBagsAhead = 8;
  constexpr int64_t kIdsAhead = 32;
  int64_t asked = 0;  // The pages of the ids before this position have been asked for.
  int64_t largest = -1;
  for (int64_t bag = begin; bag < end; ++bag) {
    const int64_t position = positions_of(call.bags, bag).begin;
    if (asked < position + kIdsAhead) {
      // In one tight loop, for the reason given at for_each_batch.
      for (asked = asked > position ? asked : position;
           asked < position + 2 * kIdsAhead && asked < call.bags.positions; ++asked) {
        const int64_t id = id_at(call.bags, asked);
        if (is_below(id, call.table_rows)) prefetch_row_start(call.table, id, call.width);
      }
    }
    // Other tables' sums lie between this one's, so the CPU does not see these writes coming.
    if (bag + kBagsAhead < end) {
      CpuTeam::prefetch(call.sums + row_of_bag(call.bags, bag + kBagsAhead) * call.stride,
                        int64_t{4} * tile_count(call.width, 0));
    }
    const int64_t largest_in_bag = sum_bag<Team>(call, bag);
    if (largest_in_bag > largest) largest = largest_in_bag;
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

static double sum_row_squares(const SortedRows& shared, int64_t begin, int64_t end) {
  const SortedRows rows = shared;
  SquareSums sums;
  const auto nothing = [](int64_t /*row*/) {};
  for_each_batch<1>(rows, begin, end, nothing, nothing, [&](const Run* runs, int run_count) {
    for (const Run* run = runs; run < runs + run_count; ++run) {
      for (int64_t column = 0; column < rows.width; column += kTileWidth) {
        Tile<CpuTeam> tile;
        const int count = tile_count(rows.width, column);
        merge<CpuTeam>(tile, rows, *run, {column, count}, 1.0F);
        sums.add(tile, count);
      }
    }
  });
  return sums.total();
}

// for_each_batch, with the prefetches that a step needs.
template <class Rule, int kRunsInBatch, class Visit>
JK_INLINE void for_each_batch_to_step(const SparseCall& call, int64_t begin, int64_t end,
                                      Visit visit) {
  const SortedRows& s = call.gradient;
  const auto find_page = [&](int64_t row) {
    prefetch_row_start(call.leaf.param, row, s.width);
    for (int slot = 0; slot < Rule::kSlots; ++slot)
      prefetch_row_start(call.leaf.state[slot], row, kIsRowwise<Rule> ? 1 : s.width);
  };
  const auto prefetch = [&](int64_t row) { prefetch_stored_row<CpuTeam, Rule>(call, row); };
  for_each_batch<kRunsInBatch>(s, begin, end, find_page, prefetch, visit);
}

// As step_rowwise in core/rows.h, for plain rows of exactly the team's width. A row's rate needs a
// sum, a root and a division, one after the other. Taking several rows through each of those
// together gives the CPU other work while it waits.
template <class Rule, class Team>
static void step_rowwise_batches(Team /*team*/, SparseCall call, int64_t begin, int64_t end) {
  constexpr int kWidth = Team::kVectors * kLanes;
  // With more, a batch's prefetches overflow the CPU's queue of misses, and the arithmetic waits.
  constexpr int kRunsInBatch = 4;
  call.gradient.width = kWidth;
  const Leaf& leaf = call.leaf;
  const auto factor = load_scalars<float>(leaf.scalars);
  const auto rule = load_scalars<Rule>(leaf.scalars + 1);
  const auto step = [&](const Run* runs, int run_count) __attribute__((always_inline)) {
    Tile<Team> gradients[kRunsInBatch];
    int64_t rows[kRunsInBatch];
    float rates[kRunsInBatch];
    int count = 0;
    for (const Run* run = runs; run < runs + run_count; ++run) {
      Tile<Team> g;
      merge<Team>(g, call.gradient, *run, {0, kWidth}, factor);
      if (!Team::any(g, kWidth)) continue;
      Tile<Team> p;
      read_tile<Team>(p, leaf.param, run->row * kWidth, kWidth);
      Floats sums[Team::kSums] = {};
      for (int k = 0; k < Team::kVectors; ++k) {
        sums[k % Team::kSums] += rule.measure(g[k], p[k]);
        gradients[count][k] = g[k];
      }
      rates[count] = Team::total(sums) / static_cast<float>(kWidth);
      rows[count++] = run->row;
    }
    for (int i = 0; i < count; ++i) {
      float accumulator = *source<float>(leaf.state[0], rows[i]);
      rates[i] = rule.advance(rates[i], accumulator);
      *destination<float>(leaf.state[0], rows[i]) = accumulator;
    }
    for (int i = 0; i < count; ++i) {
      const PlainTile<Team> stored(leaf, rows[i] * kWidth, kWidth);
      Tile<Team> p;
      Tile<Team> update;
      stored.read_param(p);
      for (int k = 0; k < Team::kVectors; ++k)
        update[k] = rule.step(gradients[i][k], p[k], rates[i]);
      stored.apply(p, update);
    }
  };
  for_each_batch_to_step<Rule, kRunsInBatch>(call, begin, end, step);
}

template <class Rule, template <class> class Stored>
static void step_any_rows(SparseCall call, int64_t begin, int64_t end) {
  const SortedRows& s = call.gradient;
  const auto factor = load_scalars<float>(call.leaf.scalars);
  const auto rule = load_scalars<Rule>(call.leaf.scalars + 1);
  const auto step = [&](const Run* runs, int count) __attribute__((noinline)) {
    for (int i = 0; i < count; ++i) step_row<CpuTeam, Stored>(rule, factor, call, runs[i]);
  };
  if (!call.every_row) {
    for_each_batch_to_step<Rule, 1>(call, begin, end, step);
    return;
  }
  for (Run run{begin, 0, first_entry_from<CpuTeam>(s, begin)}; run.row < end; ++run.row) {
    run = {run.row, run.end, end_of_run<CpuTeam>(s, run.row, run.end)};
    step(&run, 1);
  }
}

// The range is of entries, or of the table's rows if the call steps every row.
template <class Rule>
static void step_rows(const SparseCall& call, int64_t begin, int64_t end) {
  if (is_set(call.leaf.skip)) return;
  if (call.leaf.precise) {
    step_any_rows<Rule, SharedTile>(call, begin, end);
    return;
  }
  // Only a row-wise rule gets a loop for its exact width. The other rules read whole rows of state,
  // so they wait for memory in any case.
  with_team(kIsRowwise<Rule> && !call.every_row ? call.gradient.width : 0, [&](auto team) {
    if constexpr (kIsRowwise<Rule> && decltype(team)::kFull) {
      step_rowwise_batches<Rule>(team, call, begin, end);
    } else {
      step_any_rows<Rule, PlainTile>(call, begin, end);
    }
  });
}

}  // namespace JK_TARGET
}  // namespace jk

// Runs a rule over a range of one leaf.
#pragma once

#include "core/formats.h"
#include "cpu/kernels/access.h"
#include "cpu/kernels/cpu_team.h"
#include "cpu/kernels/fixed_loop.h"
#include "cpu/kernels/shared_tile.h"

namespace jk {
inline namespace JK_TARGET {

// The leaf comes by value: a store through one of its pointers could otherwise change it, as far
// as the compiler knows, and every pointer would be read again for every vector.
template <class Rule, class Access>
static void step_pairs(const PlainLeaf leaf, int64_t begin, int64_t end) {
  const auto factor = load_scalars<float>(leaf.scalars);
  const auto rule = load_scalars<Rule>(leaf.scalars + 1);
  for (int64_t i = begin; i < end; i += kPair) {
    const Pair g = read_ahead<Access>(leaf.gradient, i);
    const Pair p = leaf.param.in != nullptr ? read_ahead<Access>(leaf.param, i) : Pair{};
    Floats first[kMaxSlots];
    Floats second[kMaxSlots];
#pragma GCC unroll 4
    for (int slot = 0; slot < Rule::kSlots; ++slot) {
      const Pair state = read_ahead<Access>(leaf.state[slot], i);
      first[slot] = state.first;
      second[slot] = state.second;
    }
    const Pair update{rule.step(g.first * factor, p.first, first),
                      rule.step(g.second * factor, p.second, second)};
#pragma GCC unroll 4
    for (int slot = 0; slot < Rule::kSlots; ++slot)
      Access::write(leaf.state[slot], i, {first[slot], second[slot]});
    if (leaf.param.out != nullptr)
      Access::write(leaf.param, i, {p.first + update.first, p.second + update.second});
    if (leaf.update.out != nullptr) Access::write(leaf.update, i, update);
  }
}

using PairLoop = void (*)(PlainLeaf, int64_t, int64_t);

// Prefetches every stream two tiles ahead, one cache line for each call. A whole tile's prefetches
// at once would fill the CPU's queue of misses, and stall the arithmetic.
template <int kSlots>
class LookAhead {
 public:
  JK_INLINE explicit LookAhead(const Leaf& leaf) {
    const Stream* others[] = {&leaf.gradient, &leaf.param, &leaf.remainder};
    for (int i = 0; i < kStreams; ++i) {
      const Stream& candidate = i < 3 ? *others[i] : leaf.state[i - 3];
      const Stream& stream = candidate.in != nullptr ? candidate : leaf.gradient;
      starts_[i] = reinterpret_cast<intptr_t>(stream.in);
      eighths_[i] = bytes_before(stream.dtype, 8, kTileWidth);
    }
  }

  JK_INLINE void operator()(int64_t index) const {
    for (int i = 0; i < kStreams; ++i) {
      prefetch_line(starts_[i] + (index / 8 + kTileWidth / 4) * eighths_[i]);
    }
  }

 private:
  static constexpr int kStreams = 3 + kSlots;
  intptr_t starts_[kStreams];
  int64_t eighths_[kStreams];  // The bytes of eight elements.
};

// Calls visit(index, count) on each tile that starts in the range.
template <class Visit>
JK_INLINE void for_each_tile(const Leaf& leaf, int64_t begin, int64_t end, Visit visit) {
  const int shift = shift_of(leaf);
  int64_t row = begin / leaf.width * leaf.width;
  for (int64_t block = (begin - row + shift) / kTileWidth;;) {
    const Span span = span_of(block, leaf.width, shift);
    if (row + span.column >= end) return;
    if (row + span.column >= begin && is_visited(leaf, span)) visit(row + span.column, span.count);
    const bool is_last = span.column + span.count == leaf.width;
    row += is_last ? leaf.width : 0;
    block = is_last ? 0 : block + 1;
  }
}

template <class Rule>
static void step_precisely(const Leaf& leaf, int64_t begin, int64_t end) {
  const auto factor = load_scalars<float>(leaf.scalars);
  const auto rule = load_scalars<Rule>(leaf.scalars + 1);
  const LookAhead<Rule::kSlots> look_ahead(leaf);
  for_each_tile(leaf, begin, end, [&](int64_t index, int count) __attribute__((always_inline)) {
    const auto beside = [&](int k) {
      if (k * kLanes % 16 == 0) look_ahead(index + int64_t{k} * kLanes);
    };
    if (count == kTileWidth && kLanes >= 8) {
      step_dense_tile<FullTeam, SharedTile>(rule, factor, leaf, index, kTileWidth, beside);
    } else {
      step_dense_tile<CpuTeam, SharedTile>(rule, factor, leaf, index, count, beside);
    }
  });
}

template <class Rule, class... Formats>
static int64_t step_any_fixed(const Leaf& leaf, int64_t begin, int64_t end) {
  ((begin = step_fixed<Rule, Formats>(leaf, begin, end)), ...);
  return begin;
}

static bool has_only(Dtype dtype, const Leaf& leaf) {
  const auto fits = [dtype](const Stream& stream) {
    return stream.dtype == dtype || (stream.in == nullptr && stream.out == nullptr);
  };
  bool all = fits(leaf.gradient) && fits(leaf.param) && fits(leaf.update);
  for (const Stream& slot : leaf.state) all = all && fits(slot);
  return all;
}

template <class Rule>
static void step_range(const Leaf& leaf, int64_t begin, int64_t end) {
  if (is_set(leaf.skip)) return;
  if (leaf.precise) {
    if constexpr (kLanes >= 8 && kTrainsLargeModels<Rule>) {
      begin = step_any_fixed<Rule, Master, Stochastic, Float16State, EightBit, FourBit>(leaf, begin,
                                                                                        end);
    } else if constexpr (kLanes >= 8 && std::is_same_v<Rule, Average>) {
      begin = step_fixed<Rule, Stochastic>(leaf, begin, end);
    }
    step_precisely<Rule>(leaf, begin, end);
    return;
  }
  PairLoop loop = step_pairs<Rule, AnyDtype>;
  if (has_only(Dtype::kFloat32, leaf)) loop = step_pairs<Rule, AllFloat32>;
  if (has_only(Dtype::kBfloat16, leaf)) loop = step_pairs<Rule, AllBfloat16>;
  const int64_t tail = (end - begin) % kPair;
  loop(leaf, begin, end - tail);
  if (tail == 0) return;
  step_dense_tile<CpuTeam, PlainTile>(load_scalars<Rule>(leaf.scalars + 1),
                                      load_scalars<float>(leaf.scalars), leaf, end - tail,
                                      static_cast<int>(tail));
}

}  // namespace JK_TARGET
}  // namespace jk

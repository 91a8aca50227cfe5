// Runs a rule over a range of one leaf.
#pragma once

#include "access.h"
#include "core/leaf.h"
#include "core/rules.h"
#include "cpu_team.h"

namespace jk {
inline namespace JK_TARGET {

// The leaf comes by value: a store through one of its pointers could otherwise change it, as far
// as the compiler knows, and every pointer would be read again for every vector.
template <class Rule, class Access>
static void step_pairs(const DenseLeaf leaf, int64_t begin, int64_t end) {
  const auto scale = load_scalars<float>(leaf.scalars);
  const auto rule = load_scalars<Rule>(leaf.scalars + 1);
  for (int64_t i = begin; i < end; i += kPair) {
    const Pair g = read_ahead<Access>(leaf.gradient, i);
    const Pair p = leaf.param.in != nullptr ? read_ahead<Access>(leaf.param, i) : Pair{};
    Floats first[kMaxSlots];
    Floats second[kMaxSlots];
#pragma GCC unroll 2
    for (int slot = 0; slot < Rule::kSlots; ++slot) {
      const Pair state = read_ahead<Access>(leaf.state[slot], i);
      first[slot] = state.first;
      second[slot] = state.second;
    }
    const Pair update{rule.step(g.first * scale, p.first, first),
                      rule.step(g.second * scale, p.second, second)};
#pragma GCC unroll 2
    for (int slot = 0; slot < Rule::kSlots; ++slot)
      Access::write(leaf.state[slot], i, {first[slot], second[slot]});
    if (leaf.param.out != nullptr)
      Access::write(leaf.param, i, {p.first + update.first, p.second + update.second});
    if (leaf.update.out != nullptr) Access::write(leaf.update, i, update);
  }
}

using PairLoop = void (*)(DenseLeaf, int64_t, int64_t);

template <class Rule>
static void step_tail(const DenseLeaf& leaf, int64_t index, int count) {
  const auto scale = load_scalars<float>(leaf.scalars);
  Tile<CpuTeam> g;
  CpuTeam::read(leaf.gradient.in, leaf.gradient.dtype, index, count,
                [&](int k, Floats x) { g[k] = x * scale; });
  step_tile<CpuTeam>(load_scalars<Rule>(leaf.scalars + 1), leaf, index, count, g);
}

static bool has_only(Dtype dtype, const DenseLeaf& leaf) {
  const auto fits = [dtype](const Stream& stream) {
    return stream.dtype == dtype || (stream.in == nullptr && stream.out == nullptr);
  };
  bool all = fits(leaf.gradient) && fits(leaf.param) && fits(leaf.update);
  for (const Stream& slot : leaf.state) all = all && fits(slot);
  return all;
}

template <class Rule>
static void step_range(const DenseLeaf& leaf, int64_t begin, int64_t end) {
  PairLoop loop = step_pairs<Rule, AnyDtype>;
  if (has_only(Dtype::kFloat32, leaf)) loop = step_pairs<Rule, AllFloat32>;
  if (has_only(Dtype::kBfloat16, leaf)) loop = step_pairs<Rule, AllBfloat16>;
  const int64_t tail = (end - begin) % kPair;
  loop(leaf, begin, end - tail);
  if (tail > 0) step_tail<Rule>(leaf, end - tail, static_cast<int>(tail));
}

}  // namespace JK_TARGET
}  // namespace jk

// Runs a leaf's tape over the tiles that start in a range.
#pragma once

#include "cpu/kernels/dense_loop.h"
#include "cpu/kernels/machine.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

JK_INLINE Floats within(Floats x, int k, int count) {
  if (count == kTileWidth) return x;
  return FullTeam::places(k) < static_cast<uint32_t>(count) ? x : Floats{};
}

template <class Team, class Stored>
JK_INLINE void run_tile(Machine& machine, const Leaf& leaf, Stored& stored, int64_t index,
                        int count) {
  if (machine.needs(0)) {
    const auto factor = load_scalars<float>(leaf.scalars);
    Team::read(leaf.gradient.in, leaf.gradient.dtype, index, count,
               [&](int k, Floats x) { machine.tile(0)[k] = x * factor; });
  }
  if (machine.needs(1)) stored.read_param(machine.tile(1));
  for (int slot = 0; slot < leaf.tape->slots; ++slot) {
    if (machine.needs(kFirstSlot + slot)) stored.read_slot(slot, machine.tile(kFirstSlot + slot));
  }
  machine.run(index);
}

JK_INLINE void step_whole_tile(Machine& machine, const Leaf& leaf, int64_t index) {
  const PlainTile<FullTeam> stored(leaf, index, kTileWidth);
  run_tile<FullTeam>(machine, leaf, stored, index, kTileWidth);
  for (int slot = 0; slot < leaf.tape->slots; ++slot)
    stored.write_slot(slot, machine.result(1 + slot));
  const intptr_t p = machine.input(1, index);
  const Tile<FullTeam>& update = machine.result(0);
  if (leaf.param.out != nullptr) {
    FullTeam::write(leaf.param.out, leaf.param.dtype, index, kTileWidth,
                    [&](int k) { return vector_at(p, k) + update[k]; });
  }
  write_tile<FullTeam>(update, leaf.update, index, kTileWidth);
}

template <class Team>
[[gnu::noinline]] void step_any_tile(Machine& machine, const Leaf& leaf, int64_t index, int count) {
  SharedTile<Team> stored(leaf, index, count);
  run_tile<Team>(machine, leaf, stored, index, count);
  // The results are copied out of the machine, because a precise tile rounds its values in place.
  // That must not change a result that is one of the scalars, or that is used twice.
  Tile<Team> results[1 + kMaxSlots];
  const int slots = leaf.tape->slots;
  for (int k = 0; k < Team::vectors(count); ++k) {
    Floats new_slots[kMaxSlots] = {};
    for (int i = 0; i < slots; ++i) new_slots[i] = within(machine.result(1 + i)[k], k, count);
    stored.template keep_finite<kMaxSlots>(new_slots);
    for (int i = 0; i < slots; ++i) results[1 + i][k] = new_slots[i];
    results[0][k] = machine.result(0)[k];
    stored.draw_noise(k);
  }
  for (int i = 0; i < slots; ++i) stored.write_scale(i, results[1 + i]);
  if (stored.only_finds_scales()) return;
  stored.apply(machine.tile(1), results[0]);
  for (int i = 0; i < slots; ++i) stored.write_slot(i, results[1 + i]);
}

void step_tape(const Leaf& given, int64_t begin, int64_t end) {
  if (is_set(given.skip)) return;
  const Leaf leaf = given;  // See step_pairs.
  Machine machine(leaf, ~0U);
  for_each_tile(leaf, begin, end, [&](int64_t index, int count) __attribute__((always_inline)) {
    if (count == kTileWidth) {
      return leaf.precise ? step_any_tile<FullTeam>(machine, leaf, index, kTileWidth)
                          : step_whole_tile(machine, leaf, index);
    }
    if (!leaf.precise) machine.link(false);
    step_any_tile<CpuTeam>(machine, leaf, index, count);
  });
}

// Adds each result's elements to its sum, in an order that is the same on every instruction set.
void sum_tape(const Leaf& leaf, int64_t begin, int64_t end, double* sums) {
  if (is_set(leaf.skip)) return;
  Machine machine(leaf, leaf.tape->inputs_read);
  const int results = leaf.tape->result_count;
  Floats parts[kMaxResults][FullTeam::kSums] = {};
  const auto add = [&](int count) __attribute__((always_inline)) {
    for (int i = 0; i < results; ++i) {
      for (int j = 0; j < FullTeam::kSums; ++j) {
        Floats part = parts[i][j];
        for (int k = j; k < CpuTeam::vectors(count); k += FullTeam::kSums)
          part += within(machine.result(i)[k], k, count);
        parts[i][j] = part;
      }
    }
  };
  const auto flush = [&] {
    for (int i = 0; i < results; ++i) {
      sums[i] += FullTeam::total(parts[i]);
      for (Floats& part : parts[i]) part = Floats{};
    }
  };
  int tiles = 0;
  for_each_tile(leaf, begin, end, [&](int64_t index, int count) __attribute__((always_inline)) {
    if (count == kTileWidth && !leaf.precise) {
      const PlainTile<FullTeam> stored(leaf, index, kTileWidth);
      run_tile<FullTeam>(machine, leaf, stored, index, kTileWidth);
      add(kTileWidth);
    } else {
      if (!leaf.precise) machine.link(false);
      SharedTile<CpuTeam> stored(leaf, index, count);
      run_tile<CpuTeam>(machine, leaf, stored, index, count);
      add(count);
    }
    if (++tiles % 16 == 0) flush();  // Over more tiles, float32 would lose digits.
  });
  flush();
}

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

// Runs a leaf's tape over the tiles that start in a range.
#pragma once

#include "core/tape.h"
#include "cpu/kernels/dense_loop.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

using FullTeam = ThreadTeam<true>;

class Machine {
 public:
  // `reads` has a bit for each input that is needed.
  Machine(const Leaf& leaf, uint32_t reads)
      : leaf_(leaf), tape_(*leaf.tape), factor_(load_scalars<float>(leaf.scalars)), reads_(reads) {
    const Stream* others[] = {&leaf.gradient, &leaf.param};
    for (int input = 0; input < kFirstSlot + tape_.slots; ++input) {
      if ((reads >> input & 1U) != 0)
        watch(input < kFirstSlot ? *others[input] : leaf.state[input - kFirstSlot]);
    }
    watch(leaf.remainder);
    // The fewer the streams, the further ahead each must be asked for to keep the memory busy.
    ahead_ = int64_t{kTileWidth} * (watched_count_ > 2 ? 3 : 8);
    factors_[kOne] = 1.0F;
    for (int i = 0; i < tape_.numbers; ++i) {
      const float number = factors_[kFirstNumber + i] = load_scalars<float>(leaf.scalars + 1 + i);
      for (Floats& vector : values_[kFirstNumber + i]) vector = splat<Floats>(number);
    }
    // Every instruction takes whole tiles, also where the leaf has only a part of one.
    for (int input = 0; input < kFirstNumber; ++input) clear<FullTeam>(values_[input], kTileWidth);
  }

  template <class Team, template <class> class Stored>
  JK_INLINE void step(int64_t index, int count) {
    Stored<Team> stored(leaf_, index, count);  // NOLINT(misc-const-correctness)
    read<Team>(stored, index, count);
    run(index);
    // A result may be a scalar or be used twice, and a precise tile rounds its values in place.
    Tile<Team> results[1 + kMaxSlots];
    const bool plain = !leaf_.precise;
    for (int k = 0; k < Team::vectors(count) && !plain; ++k) {
      Floats slots[kMaxSlots] = {};
      for (int i = 0; i < tape_.slots; ++i) slots[i] = within(result(1 + i)[k], k, count);
      stored.template keep_finite<kMaxSlots>(slots);
      for (int i = 0; i < tape_.slots; ++i) results[1 + i][k] = slots[i];
      stored.draw_noise(k);
    }
    for (int i = 0; i < tape_.slots; ++i)
      stored.write_slot(i, plain ? result(1 + i) : results[1 + i]);
    for (int k = 0; k < Team::vectors(count); ++k) results[0][k] = result(0)[k];
    stored.apply(values_[1], results[0]);
  }

  // Adds each result's elements to its sum, in an order that is the same on every instruction set.
  template <class Team, template <class> class Stored>
  JK_INLINE void add_up(int64_t index, int count, double* sums) {
    Stored<Team> stored(leaf_, index, count);  // NOLINT(misc-const-correctness)
    read<Team>(stored, index, count);
    run(index);
    for (int i = 0; i < tape_.result_count; ++i) {
      const Floats* own = result(i);
      for (int j = 0; j < Team::kSums; ++j) {
        Floats part = parts_[i][j];
        for (int k = j; k < Team::vectors(count); k += Team::kSums)
          part += within(own[k], k, count);
        parts_[i][j] = part;
      }
    }
    // Over more tiles than these, float32 would lose digits.
    if (++tiles_ % 16 == 0) flush(sums);
  }

  void flush(double* sums) {
    for (int i = 0; i < tape_.result_count; ++i) {
      sums[i] += FullTeam::total(parts_[i]);
      for (Floats& part : parts_[i]) part = Floats{};
    }
  }

 private:
  JK_INLINE Tile<FullTeam>& result(int i) { return values_[tape_.results[i]]; }

  void watch(const Stream& stream) {
    if (stream.in != nullptr)
      watched_[watched_count_++] = {reinterpret_cast<intptr_t>(stream.in),
                                    byte_width(stream.dtype)};
  }

  static JK_INLINE Floats within(Floats x, int k, int count) {
    return count == kTileWidth                                  ? x
           : FullTeam::places(k) < static_cast<uint32_t>(count) ? x
                                                                : Floats{};
  }

  template <class Team, class Stored>
  JK_INLINE void read(Stored& stored, int64_t index, int count) {
    if ((reads_ & 1U) != 0) {
      Team::read(leaf_.gradient.in, leaf_.gradient.dtype, index, count,
                 [&](int k, Floats x) { values_[0][k] = x * factor_; });
    }
    if ((reads_ & 2U) != 0) stored.read_param(values_[1]);
    for (int slot = 0; slot < tape_.slots; ++slot) {
      if ((reads_ >> (kFirstSlot + slot) & 1U) != 0)
        stored.read_slot(slot, values_[kFirstSlot + slot]);
    }
  }

  JK_OUTLINE void run(int64_t index) {
    constexpr int kLines = kTileWidth / 16;
    const int length = tape_.length;
    int line = 0;
    for (int i = 0; i < length; ++i) {
      // The prefetches are spread over the instructions.
      for (; line * length < (i + 1) * kLines; ++line) {
        const int64_t ahead = index + ahead_ + int64_t{line} * 16;
        for (int j = 0; j < watched_count_; ++j)
          prefetch_line<Cache::kL1>(watched_[j].start + ahead * watched_[j].bytes);
      }
      execute(tape_.instructions[i], values_[kFirstResult + i]);
    }
  }

  JK_INLINE void execute(Instruction own, Floats* to) const {
    const float a = factors_[own.a];
    const float b = factors_[own.b];
    const Floats* first = values_[own.x];
    const Floats* second = values_[own.y];
    const Floats* condition = values_[own.condition];
    const auto each = [&](auto operation) {
#pragma GCC unroll 8
      for (int k = 0; k < FullTeam::kVectors; ++k)
        to[k] = operation(a * first[k], b * second[k], k);
    };
    using V = Floats;
    const V yes = splat<V>(1.0F);
    switch (own.operation) {
      case Operation::kAdd: return each([](V x, V y, int) { return x + y; });
      case Operation::kSubtract: return each([](V x, V y, int) { return x - y; });
      case Operation::kMultiply: return each([](V x, V y, int) { return x * y; });
      case Operation::kDivide: return each([](V x, V y, int) { return x / y; });
      // As in XLA, a NaN on either side is the result.
      case Operation::kMax:
        return each([](V x, V y, int) { return is_number(x) ? (x > y ? x : y) : x; });
      case Operation::kMin:
        return each([](V x, V y, int) { return is_number(x) ? (x < y ? x : y) : x; });
      case Operation::kLess: return each([&](V x, V y, int) { return x < y ? yes : V{}; });
      case Operation::kLessOrEqual: return each([&](V x, V y, int) { return x <= y ? yes : V{}; });
      case Operation::kEqual: return each([&](V x, V y, int) { return x == y ? yes : V{}; });
      case Operation::kSelect:
        return each([&](V x, V y, int k) { return condition[k] != 0.0F ? x : y; });
      case Operation::kAbs: return each([](V x, V, int) { return magnitude(x); });
      case Operation::kSign: return each([](V x, V, int) { return sign(x); });
      case Operation::kSqrt: return each([](V x, V, int) { return square_root(x); });
    }
  }

  Tile<FullTeam> values_[kValues];
  Floats parts_[kMaxResults][FullTeam::kSums] = {};
  const Leaf leaf_;
  const Tape& tape_;
  float factor_;
  uint32_t reads_;
  struct Watched {
    intptr_t start;
    int64_t bytes;
  };
  Watched watched_[kFirstNumber + 1];
  int64_t ahead_ = 0;
  int watched_count_ = 0;
  int tiles_ = 0;
  float factors_[kOne + 1];
};

void step_tape(const Leaf& leaf, int64_t begin, int64_t end) {
  if (is_set(leaf.skip)) return;
  Machine machine(leaf, ~0U);
  for_each_tile(leaf, begin, end, [&](int64_t index, int count) {
    if (count == kTileWidth && !leaf.precise)
      return machine.step<FullTeam, PlainTile>(index, kTileWidth);
    machine.step<CpuTeam, PreciseTile>(index, count);
  });
}

void sum_tape(const Leaf& leaf, int64_t begin, int64_t end, double* sums) {
  if (is_set(leaf.skip)) return;
  Machine machine(leaf, leaf.tape->inputs_read);
  for_each_tile(leaf, begin, end, [&](int64_t index, int count) {
    if (count == kTileWidth && !leaf.precise)
      return machine.add_up<FullTeam, PlainTile>(index, kTileWidth, sums);
    machine.add_up<CpuTeam, PreciseTile>(index, count, sums);
  });
  machine.flush(sums);
}

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

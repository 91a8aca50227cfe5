// Runs a tape's instructions on one tile at a time.
#pragma once

#include "core/tape.h"
#include "cpu/kernels/cpu_team.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

// Where a value is for each tile: in one of the machine's own, or in a float32 array.
struct Place {
  intptr_t start;
  int64_t stride;  // In bytes for each element of the leaf: 0 for the machine's own.

  [[nodiscard]] JK_INLINE intptr_t at(int64_t index) const { return start + index * stride; }
};

JK_INLINE Floats vector_at(intptr_t tile, int k) {
  return load<Floats>(reinterpret_cast<const Floats*>(tile) + k);
}

class Machine {
 public:
  // `reads` has a bit for each input that is needed.
  Machine(const Leaf& leaf, uint32_t reads) : tape_(*leaf.tape), leaf_(leaf), reads_(reads) {
    for (int i = 0; i < tape_.numbers; ++i) {
      for (Floats& vector : values_[kFirstNumber + i])
        vector = splat<Floats>(load_scalars<float>(leaf.scalars + 1 + i));
    }
    // Every instruction takes whole tiles, also where the leaf has only a part of one.
    for (int input = 0; input < kFirstNumber; ++input) clear<FullTeam>(values_[input], kTileWidth);
    link(!leaf.precise);
    watch_streams();
  }

  // With `in_arrays`, float32 inputs are read where they are, which needs whole tiles.
  void link(bool in_arrays) {
    uint32_t results = 0;
    for (int i = 0; i < tape_.result_count; ++i)
      results |= tape_.results[i] < kFirstNumber ? 1U << tape_.results[i] : 0;
    for (int value = 0; value < kFirstResult + tape_.length; ++value)
      places_[value] = {reinterpret_cast<intptr_t>(values_[value]), 0};
    copied_ = reads_;
    for (int input = 0; in_arrays && input < kFirstSlot + tape_.slots; ++input) {
      const Stream& own = stream(input);
      // An input that is also a result could be overwritten before it is stored.
      const bool is_as_stored = own.in != nullptr && own.dtype == Dtype::kFloat32 &&
                                (results >> input & 1U) == 0 && (input > 0 || *leaf_.scalars == 1);
      if (!is_as_stored) continue;
      places_[input] = {reinterpret_cast<intptr_t>(own.in), sizeof(float)};
      copied_ &= ~(1U << input);
    }
    const auto factor = [&](int value) { return value == kOne ? 1.0F : values_[value][0][0]; };
    for (int i = 0; i < tape_.length; ++i) {
      const Instruction own = tape_.instructions[i];
      Linked& to = linked_[i];
      to.x = places_[own.x], to.y = places_[own.y], to.condition = places_[own.condition];
      to.a = factor(own.a), to.b = factor(own.b), to.operation = own.operation;
    }
  }

  // Whether the caller must put this input into its tile before `run`.
  [[nodiscard]] JK_INLINE bool needs(int input) const { return (copied_ >> input & 1U) != 0; }
  JK_INLINE Tile<FullTeam>& tile(int value) { return values_[value]; }
  [[nodiscard]] JK_INLINE intptr_t input(int value, int64_t index) const {
    return places_[value].at(index);
  }
  JK_INLINE Tile<FullTeam>& result(int i) { return values_[tape_.results[i]]; }

  JK_INLINE void run(int64_t index) {
    const Place* line = lines_;
    const auto prefetch_until = [&](const Place* end) {
#pragma GCC unroll 1
      for (; line < end; ++line) prefetch_line<Cache::kL1>(line->at(index));
    };
    const int length = tape_.length;
    for (int i = 0; i < length; ++i) {
      prefetch_until(linked_[i].lines_end);
      execute(linked_[i], index, values_[kFirstResult + i]);
    }
  }

 private:
  struct Linked {
    Place x, y, condition;
    const Place* lines_end;  // Of those that are prefetched before it.
    float a, b;
    Operation operation;
  };

  [[nodiscard]] const Stream& stream(int input) const {
    return input == 0 ? leaf_.gradient : input == 1 ? leaf_.param : leaf_.state[input - kFirstSlot];
  }

  // Shares a later tile's lines of the cache among the instructions. Prefetches in one burst, or
  // of one stream after another, would stall the arithmetic.
  void watch_streams() {
    const Stream* streams[kFirstNumber + 1];
    int count = 0;
    for (int input = 0; input < kFirstSlot + tape_.slots; ++input) {
      // The CPU's own prefetcher keeps up with packed codes.
      if ((reads_ >> input & 1U) != 0 && stream(input).in != nullptr &&
          !is_packed(stream(input).dtype))
        streams[count++] = &stream(input);
    }
    if (leaf_.remainder.in != nullptr) streams[count++] = &leaf_.remainder;
    // The fewer the streams, the further ahead each must be asked for to keep the memory busy.
    const int64_t ahead = int64_t{kTileWidth} * (count > 2 ? 4 : 10);
    int lines = 0;
    for (int64_t element = 0; element < kTileWidth; element += kCacheLine / 4) {
      for (int i = 0; i < count; ++i) {
        const int64_t bytes = byte_width(streams[i]->dtype);
        if (element * bytes % kCacheLine != 0) continue;
        const auto start = reinterpret_cast<intptr_t>(streams[i]->in);
        lines_[lines++] = {start + (ahead + element) * bytes, bytes};
      }
    }
    for (int i = 0; i < tape_.length; ++i)
      linked_[i].lines_end = lines_ + (i + 1) * lines / tape_.length;
  }

  static JK_INLINE void execute(const Linked& own, int64_t index, Floats* __restrict to) {
    const float a = own.a;
    const float b = own.b;
    const intptr_t first = own.x.at(index);
    const intptr_t second = own.y.at(index);
    const auto each = [&](auto operation) {
#pragma GCC unroll 8
      for (int k = 0; k < FullTeam::kVectors; ++k)
        to[k] = operation(a * vector_at(first, k), b * vector_at(second, k), k);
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
      case Operation::kSelect: {
        const intptr_t condition = own.condition.at(index);
        return each([&](V x, V y, int k) { return vector_at(condition, k) != 0.0F ? x : y; });
      }
      case Operation::kAbs: return each([](V x, V, int) { return magnitude(x); });
      case Operation::kSign: return each([](V x, V, int) { return sign(x); });
      case Operation::kSqrt: return each([](V x, V, int) { return square_root(x); });
    }
  }

  Tile<FullTeam> values_[kValues];
  const Tape& tape_;
  const Leaf& leaf_;
  Place places_[kValues];
  Linked linked_[kMaxInstructions];
  Place lines_[int64_t{kFirstNumber + 1} * kTileWidth * 4 / kCacheLine];
  uint32_t reads_;
  uint32_t copied_ = 0;
};

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

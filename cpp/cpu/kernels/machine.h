// Runs a tape's instructions on one tile at a time.
#pragma once

#include "core/tape.h"
#include "cpu/kernels/instructions.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

class Machine {
 public:
  // `reads` has a bit for each input that is needed.
  Machine(const Leaf& leaf, uint32_t reads) : tape_(*leaf.tape), leaf_(leaf), reads_(reads) {
    for (int i = 0; i < tape_.numbers; ++i) {
      for (Floats& vector : values_[kFirstNumber + i])
        vector = splat<Floats>(load_scalars<float>(leaf.scalars + 1 + i));
    }
    // Every instruction reads whole tiles, even where the leaf fills only a part of one, so the
    // input tiles must be initialized.
    for (int input = 0; input < kFirstNumber; ++input) clear<FullTeam>(values_[input], kTileWidth);
    link(!leaf.precise);
    watch_streams();
  }

  // Gives each instruction the addresses of its operands. With `in_arrays`, float32 inputs are read
  // straight from the leaf's arrays and not copied first, which is safe only for whole tiles.
  void link(bool in_arrays) {
    uint32_t results = 0;
    for (int i = 0; i < tape_.result_count; ++i)
      results |= tape_.results[i] < kFirstNumber ? 1U << tape_.results[i] : 0;
    for (int value = 0; value < kFirstResult + tape_.length; ++value)
      places_[value] = {reinterpret_cast<intptr_t>(values_[value]), 0};
    copied_ = reads_;
    for (int input = 0; in_arrays && input < kFirstSlot + tape_.slots; ++input) {
      const Stream& stored = stream(input);
      // An input that is also a result could be overwritten before it is stored.
      const bool is_as_stored = stored.in != nullptr && stored.dtype == Dtype::kFloat32 &&
                                (results >> input & 1U) == 0 && (input > 0 || *leaf_.scalars == 1);
      if (!is_as_stored) continue;
      places_[input] = {reinterpret_cast<intptr_t>(stored.in), sizeof(float)};
      copied_ &= ~(1U << input);
    }
    link_instructions();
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
      if (has_few_streams_) {
#pragma GCC unroll 1
        for (; line < end; ++line) prefetch_line<Cache::kL2>(line->at(index));
      } else {
#pragma GCC unroll 1
        for (; line < end; ++line) prefetch_line<Cache::kL1>(line->at(index));
      }
    };
    const int length = length_;
    for (int i = 0; i < length; ++i) {
      prefetch_until(lines_ends_[i]);
      linked_[i].run(linked_[i], index);
    }
  }

 private:
  static bool is_number_value(int value) { return value >= kFirstNumber && value < kFirstResult; }

  [[nodiscard]] Operand operand(int value, int factor) const {
    const float scale = factor == kOne ? 1.0F : values_[factor][0][0];
    if (is_number_value(value)) return {Form::kNumber, places_[value], scale};
    return {factor == kOne ? Form::kPlain : Form::kScaled, places_[value], scale};
  }

  // A selection by a scalar, as in Optax's clip, goes the same way for a whole leaf. So both of its
  // operands are replaced by the chosen one, and the instructions that only the other side needs
  // are then dropped.
  [[nodiscard]] Instruction decided(Instruction given) const {
    if (given.operation != Operation::kSelect || !is_number_value(given.condition)) return given;
    if (values_[given.condition][0][0] == 0.0F) given.x = given.y, given.a = given.b;
    given.y = given.x, given.b = given.a;
    return given;
  }

  void link_instructions() {
    bool is_needed[kValues] = {};
    for (int i = 0; i < tape_.result_count; ++i) is_needed[tape_.results[i]] = true;
    for (int i = tape_.length - 1; i >= 0; --i) {
      if (!is_needed[kFirstResult + i]) continue;
      const Instruction next = decided(tape_.instructions[i]);
      is_needed[next.x] = is_needed[next.y] = is_needed[next.condition] = true;
    }
    length_ = 0;
    for (int i = 0; i < tape_.length; ++i) {
      if (!is_needed[kFirstResult + i]) continue;
      const Instruction next = decided(tape_.instructions[i]);
      linked_[length_++] = linked(next.operation, operand(next.x, next.a), operand(next.y, next.b),
                                  places_[next.condition], values_[kFirstResult + i]);
    }
  }

  [[nodiscard]] const Stream& stream(int input) const {
    return input == 0 ? leaf_.gradient : input == 1 ? leaf_.param : leaf_.state[input - kFirstSlot];
  }

  // Plans the prefetches: lists the cache lines of a tile further on, and spreads them evenly over
  // the instructions. Prefetching them in one burst, or one stream after another, would stall the
  // arithmetic.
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
    // The first cache cannot wait for that many lines at once, so they go to the second.
    has_few_streams_ = count <= 2;
    const int64_t ahead = int64_t{kTileWidth} * (has_few_streams_ ? 10 : 4);
    int lines = 0;
    for (int64_t element = 0; element < kTileWidth; element += kCacheLine / 4) {
      for (int i = 0; i < count; ++i) {
        const int64_t bytes = byte_width(streams[i]->dtype);
        if (element * bytes % kCacheLine != 0) continue;
        const auto start = reinterpret_cast<intptr_t>(streams[i]->in);
        lines_[lines++] = {start + (ahead + element) * bytes, bytes};
      }
    }
    for (int i = 0; i < length_; ++i) lines_ends_[i] = lines_ + (i + 1) * lines / length_;
  }

  Tile<FullTeam> values_[kValues];
  const Tape& tape_;
  const Leaf& leaf_;
  Place places_[kValues];
  Linked linked_[kMaxInstructions];  // The instructions that are needed.
  int length_ = 0;
  // For each instruction, the end of the part of `lines_` that is prefetched before it runs.
  const Place* lines_ends_[kMaxInstructions];
  Place lines_[int64_t{kFirstNumber + 1} * kTileWidth * 4 / kCacheLine];
  bool has_few_streams_ = false;
  uint32_t reads_;
  uint32_t copied_ = 0;
};

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

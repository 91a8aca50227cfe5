// The loops that run one instruction of a tape on one tile.
#pragma once

#include "core/tape.h"
#include "cpu/kernels/cpu_team.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

// Where to find a value for the tile at a given index of the leaf. The value is either in one of
// the Machine's tiles, which has the same address for every index, or in a float32 array of the
// leaf.
struct Place {
  intptr_t start;
  // Bytes for each element of the leaf, or 0 for a tile of the Machine.
  int64_t stride;

  [[nodiscard]] JK_INLINE intptr_t at(int64_t index) const { return start + index * stride; }
};

JK_INLINE Floats vector_at(intptr_t tile, int k) {
  return load<Floats>(reinterpret_cast<const Floats*>(tile) + k);
}

// How an instruction reads an operand. kScaled multiplies a tile by the factor, and is right for
// any operand. The other two are shortcuts: kPlain skips the product where there is no factor, and
// kNumber loads a scalar once instead of loading its whole tile. Only arithmetic operations use the
// shortcuts, because they flush a subnormal just as the product with 1 would.
enum class Form : uint8_t { kScaled, kPlain, kNumber };

struct Operand {
  Form form;
  Place place;
  float factor;
};

// An instruction, with the addresses of its values and the loop that suits them.
struct Linked {
  void (*run)(const Linked& instruction, int64_t index);
  Operand x, y;
  Place condition;
  Floats* result;
};

template <Form kForm>
class Reader {
 public:
  JK_INLINE Reader(const Operand& operand, int64_t index)
      : tile_(operand.place.at(index)), constant_(splat<Floats>(operand.factor)) {
    if (kForm == Form::kNumber) constant_ *= vector_at(tile_, 0);
  }

  JK_INLINE Floats operator[](int k) const {
    if (kForm == Form::kNumber) return constant_;
    return kForm == Form::kPlain ? vector_at(tile_, k) : constant_ * vector_at(tile_, k);
  }

 private:
  intptr_t tile_;
  Floats constant_;
};

template <Operation kOperation>
JK_INLINE Floats result_of(Floats x, Floats y, Floats condition) {
  const auto yes = splat<Floats>(1.0F);
  switch (kOperation) {
    case Operation::kAdd: return x + y;
    case Operation::kSubtract: return x - y;
    case Operation::kMultiply: return x * y;
    case Operation::kDivide: return x / y;
    // As in XLA, a NaN on either side is the result.
    case Operation::kMax: return is_number(x) ? (x > y ? x : y) : x;
    case Operation::kMin: return is_number(x) ? (x < y ? x : y) : x;
    case Operation::kLess: return x < y ? yes : Floats{};
    case Operation::kLessOrEqual: return x <= y ? yes : Floats{};
    case Operation::kEqual: return x == y ? yes : Floats{};
    case Operation::kSelect: return condition != 0.0F ? x : y;
    case Operation::kAbs: return magnitude(x);
    case Operation::kSign: return sign(x);
    case Operation::kSqrt: return square_root(x);
  }
}

template <Operation kOperation, Form kX = Form::kScaled, Form kY = Form::kScaled>
void run_instruction(const Linked& instruction, int64_t index) {
  const Reader<kX> x(instruction.x, index);
  const Reader<kY> y(instruction.y, index);
  const intptr_t condition = instruction.condition.at(index);
  Floats* __restrict to = instruction.result;
#pragma GCC unroll 16
  for (int k = 0; k < FullTeam::kVectors; ++k)
    to[k] = result_of<kOperation>(x[k], y[k], vector_at(condition, k));
}

using InstructionLoop = decltype(Linked::run);

template <Operation kOperation, Form kX>
InstructionLoop loop_for(Form y) {
  if (y == Form::kPlain) return run_instruction<kOperation, kX, Form::kPlain>;
  if (y == Form::kNumber) return run_instruction<kOperation, kX, Form::kNumber>;
  return run_instruction<kOperation, kX, Form::kScaled>;
}

template <Operation kOperation>
InstructionLoop loop_for(Form x, Form y) {
  return x == Form::kPlain ? loop_for<kOperation, Form::kPlain>(y)
                           : loop_for<kOperation, Form::kScaled>(y);
}

InstructionLoop loop_for(Operation operation, Form x, Form y) {
  switch (operation) {
    case Operation::kAdd: return loop_for<Operation::kAdd>(x, y);
    case Operation::kSubtract: return loop_for<Operation::kSubtract>(x, y);
    case Operation::kMultiply: return loop_for<Operation::kMultiply>(x, y);
    case Operation::kDivide: return loop_for<Operation::kDivide>(x, y);
    case Operation::kMax: return run_instruction<Operation::kMax>;
    case Operation::kMin: return run_instruction<Operation::kMin>;
    case Operation::kLess: return run_instruction<Operation::kLess>;
    case Operation::kLessOrEqual: return run_instruction<Operation::kLessOrEqual>;
    case Operation::kEqual: return run_instruction<Operation::kEqual>;
    case Operation::kSelect: return run_instruction<Operation::kSelect>;
    case Operation::kAbs: return run_instruction<Operation::kAbs>;
    case Operation::kSign: return run_instruction<Operation::kSign>;
    case Operation::kSqrt: break;
  }
  return x == Form::kPlain ? run_instruction<Operation::kSqrt, Form::kPlain>
                           : run_instruction<Operation::kSqrt>;
}

Linked linked(Operation operation, Operand x, Operand y, Place condition, Floats* result) {
  return {loop_for(operation, x.form, y.form), x, y, condition, result};
}

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

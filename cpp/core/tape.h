// A rule as data: a few instructions that a kernel runs on each tile. See reference/tape.py.
#pragma once

#include <cstdint>

#include "core/leaf.h"

namespace jk {

// In the order of OPERATIONS in jaxopt_kernels/reference/tape.py. A truth value is 0 or 1.
enum class Operation : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMax,
  kMin,
  kLess,
  kLessOrEqual,
  kEqual,
  kSelect,
  kAbs,
  kSign,
  kSqrt,
};

inline constexpr int kMaxInstructions = 96;
inline constexpr int kMaxNumbers = 64;
inline constexpr int kMaxResults = 8;

// An instruction names its operands by their index in one list of values. That list has the
// gradient (0), the parameter (1) and the slots, then the leaf's scalars, and then the result of
// each instruction.
inline constexpr int kFirstSlot = 2;
inline constexpr int kFirstNumber = kFirstSlot + kMaxSlots;
inline constexpr int kFirstResult = kFirstNumber + kMaxNumbers;
inline constexpr int kValues = kFirstResult + kMaxInstructions;

// In place of a factor's index, this means that the operand is not scaled.
inline constexpr uint8_t kOne = 255;

// Computes operation(a * x, b * y). All four are indices of values, and the factors a and b are
// scalars. The factors cost next to nothing beside the loads, and halve the number of instructions
// of most optimizers.
struct Instruction {
  Operation operation;
  uint8_t x, a, y, b;
  // kSelect gives a * x where this value is true, and b * y elsewhere.
  uint8_t condition;
};

struct Tape {
  int slots, numbers, length, result_count;
  // Bit i is set if the tape reads input i: the gradient, the parameter or a slot.
  uint32_t inputs_read;
  // The indices of the update and the new slots, or of the values to sum if the tape only sums.
  uint8_t results[kMaxResults];
  Instruction instructions[kMaxInstructions];
};

}  // namespace jk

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

// The values are the gradient, the parameter and the slots; the leaf's scalars; and then the result
// of each instruction.
inline constexpr int kFirstSlot = 2;
inline constexpr int kFirstNumber = kFirstSlot + kMaxSlots;
inline constexpr int kFirstResult = kFirstNumber + kMaxNumbers;
inline constexpr int kValues = kFirstResult + kMaxInstructions;

inline constexpr uint8_t kOne = 255;  // As a factor: none.

// It gives operation(a * x, b * y), where a and b are scalars. The factors cost next to nothing
// beside the loads, and halve the instructions of most optimizers.
struct Instruction {
  Operation operation;
  uint8_t x, a, y, b;
  uint8_t condition;  // kSelect gives the first where this is true, and else the second.
};

struct Tape {
  int slots, numbers, length, result_count;
  uint32_t inputs_read;          // A bit for each.
  uint8_t results[kMaxResults];  // The update and the new slots; or the values to sum.
  Instruction instructions[kMaxInstructions];
};

}  // namespace jk

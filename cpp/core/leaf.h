// The plain structs that handlers give to kernels. They cross the borders between instruction
// sets and between host and device, so they have no member functions.
#pragma once

#include <cstdint>

namespace jk {

enum class Dtype : uint8_t { kFloat32, kBfloat16, kFloat16 };

inline constexpr int kMaxSlots = 2;

// An array that a step reads, writes or both. `in` and `out` are equal when it works in place.
struct Stream {
  const void* in;
  void* out;
  Dtype dtype;
};

struct DenseLeaf {
  int64_t size;
  const float* scalars;  // The gradient's scale, then the members of the rule.
  Stream gradient;
  Stream param;   // `in` is null if nothing needs it; `out` if nobody reads the result.
  Stream update;  // `out` is null if nobody reads it.
  Stream state[kMaxSlots];
};

struct NormLeaf {
  int64_t size;
  Stream values;
};

}  // namespace jk

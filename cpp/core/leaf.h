// The plain structs that handlers give to kernels. They cross the borders between instruction
// sets and between host and device, so they have no member functions.
#pragma once

#include <cstdint>

namespace jk {

// The integers are the remainders of master weights, and the codes of block-scaled state.
enum class Dtype : uint8_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt16,
  kUint16,
  kInt8,
  kUint8,
  kInt4,
  kUint4,
};

// 4-bit codes fill 32-bit words from the low end, and each row starts a new word.
inline constexpr int kCodesPerWord = 8;

enum class Rounding : uint8_t { kNearest, kStochastic, kTruncate };

inline constexpr int kMaxSlots = 5;  // As MOST_SLOTS in jaxopt_kernels/reference/tape.py.

// Also the block of block-scaled state: BLOCK in jaxopt_kernels/reference/blocks.py.
inline constexpr int kTileWidth = 128;

// An array that a step reads, writes or both. `in` and `out` are equal when it works in place.
struct Stream {
  const void* in;
  void* out;
  Dtype dtype;
};

struct PlainLeaf {
  int64_t size;
  const float* scalars;  // A factor for the gradient, then the members of the rule.
  const bool* skip;      // If it is there and true, the step touches nothing.
  Stream gradient;
  Stream param;   // `in` is null if nothing needs it; `out` if nobody reads the result.
  Stream update;  // `out` is null if nobody reads it.
  Stream state[kMaxSlots];
};

// An element's noise depends on its index in the whole leaf. Where a leaf is split along an axis
// other than the first, a shard's elements are not contiguous in the whole: after each `run` of
// them come `gap` of other shards'. The limit is MAX_CUTS in jaxopt_kernels/_xla/shards.py.
inline constexpr int kMaxCuts = 3;
struct Cut {
  int64_t run;  // 0 if unused.
  int64_t gap;
};

// A device's columns of a scaled leaf may start or end inside a block, whose scale then depends on
// another device's elements too. Such a shard takes two passes. The first writes only the new
// scales of its parts of blocks. The devices exchange those, and the second steps with the largest.
// `Shard` in jaxopt_kernels/reference/blocks.py says how its scales and codes lie.
enum class Sharing : uint8_t { kNone, kFindsScales, kTakesScales };

struct Tape;

struct Leaf : PlainLeaf {
  const Tape* tape;  // If that, and no compiled rule, steps it.
  bool precise;      // Whether it has a master, scales or a rounding other than to nearest.
  bool scaled;       // Whether its state is codes, with a scale for each block.
  Rounding rounding;
  Sharing sharing;
  uint32_t salt;
  uint32_t first;  // If this is a window of a leaf: where it starts, modulo 2^32.
  // The noise's key, the first element's place in the whole leaf, and with `sharing` its column.
  const uint32_t* key;
  Cut cuts[kMaxCuts];  // The innermost first.
  int64_t width;       // Tiles restart at each multiple: a scaled leaf's last axis, or a cut's run.
  Stream remainder;    // Null without a master.
  Stream scales[kMaxSlots];
};

struct Values {
  int64_t size;
  Stream stream;
};

}  // namespace jk

// The plain structs that handlers give to kernels. They are passed between code that is compiled
// for different instruction sets, and between host and device, so they have no member functions.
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

// The number of elements in a tile (see tile.h). It is also the size of a block of block-scaled
// state: BLOCK in jaxopt_kernels/reference/blocks.py.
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

// An element's noise depends on its index in the whole leaf, not in this device's shard. Where a
// leaf is split along an axis other than the first, a shard's elements are not contiguous in the
// whole leaf: after each `run` of them come `gap` elements of other shards. For example, a shard
// with 2 of a matrix's 8 columns has a run of 2 and a gap of 6. The most cuts that a leaf can have
// is MAX_CUTS in jaxopt_kernels/_xla/shards.py.
inline constexpr int kMaxCuts = 3;
struct Cut {
  int64_t run;  // 0 if unused.
  int64_t gap;
};

// A device's columns of a scaled leaf may start or end inside a block. That block's scale then
// depends on another device's elements too, so the shard is stepped in two passes. The first
// (kFindsScales) writes nothing but the new scale of this device's part of each shared block. The
// devices exchange those, and the second pass (kTakesScales) steps with the largest for each block.
// `Shard` in jaxopt_kernels/reference/blocks.py describes the layout of the scales and codes.
enum class Sharing : uint8_t { kNone, kFindsScales, kTakesScales };

struct Tape;

struct Leaf : PlainLeaf {
  // The tape that steps this leaf, or null if a compiled rule does.
  const Tape* tape;
  bool precise;  // Whether it has a master, scales or a rounding other than to nearest.
  bool scaled;   // Whether its state is codes, with a scale for each block.
  Rounding rounding;
  Sharing sharing;
  uint32_t salt;
  // If this is only a window of a larger leaf: the index at which it starts there, modulo 2^32.
  uint32_t first;
  // key[0] is the key of the noise, and key[1] is the index of the shard's first element in the
  // whole leaf. With `sharing`, key[2] is that element's column.
  const uint32_t* key;
  Cut cuts[kMaxCuts];  // The innermost first.
  // A new tile starts at each multiple of this. It is the last axis of a scaled leaf, or else the
  // run of the first cut, or else the leaf's size.
  int64_t width;
  Stream remainder;  // Null without a master.
  Stream scales[kMaxSlots];
};

struct Values {
  int64_t size;
  Stream stream;
};

}  // namespace jk

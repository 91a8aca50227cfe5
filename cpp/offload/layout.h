// Where each part of a state lies in the blocks of a file. docs/formats.md describes it for users.
// It depends on the leaves alone, so a file can be read with any budget.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/leaf.h"

namespace jk::offload {

inline constexpr int64_t kBlock = 65536;
inline constexpr int64_t kBlockHeader = 64;

inline constexpr int kStoredSlots = 3;
// A leaf's arrays: its slots, their scales, and its remainder.
inline constexpr int kArrays = 2 * kStoredSlots + 1;
inline constexpr int kRemainder = kArrays - 1;
inline bool is_scales(int array) { return array >= kStoredSlots && array != kRemainder; }

struct StoredLeaf {
  int64_t size;
  int64_t width;  // The last axis if it has codes, or the run of its first cut, or the size.
  int64_t kind;   // Which of the handle's sets of initial values this leaf starts from.
  std::array<std::optional<Dtype>, kArrays> dtypes;
  bool has_whole_rows;  // Whether a window never ends inside a row.

  // The bytes that one of the leaf's arrays takes for this many elements. They must be whole rows,
  // or a part of a row that starts at a tile.
  [[nodiscard]] int64_t bytes(int array, int64_t elements) const;
};

struct Layout {
  // `numbers` has the fingerprint, and then for each leaf its size, its width, its kind and the
  // dtype of each array, with -1 for an array that it lacks. A negative width means that
  // `has_whole_rows` is set.
  Layout(const int64_t* numbers, size_t count);

  [[nodiscard]] int64_t count_blocks() const;

  uint64_t fingerprint = 0;
  std::vector<StoredLeaf> leaves;
};

// Neighbouring elements of one leaf: whole rows, or a part of one. No window spans two blocks.
struct Window {
  size_t leaf;
  int64_t first, count;
  std::array<int64_t, kArrays> offsets;  // Of each array, in bytes.
};

// Fills one block after another.
class Packer {
 public:
  explicit Packer(const Layout& layout) : leaves_(&layout.leaves) {}

  [[nodiscard]] bool done() const { return leaf_ == leaves_->size(); }
  // Appends the windows of the next block, which starts at this offset.
  void pack(int64_t block_offset, std::vector<Window>& windows);

 private:
  const std::vector<StoredLeaf>* leaves_;
  size_t leaf_ = 0;
  int64_t element_ = 0;
};

}  // namespace jk::offload

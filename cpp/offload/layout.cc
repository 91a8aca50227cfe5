#include "offload/layout.h"

#include <algorithm>
#include <cstdlib>

#include "core/tile.h"
#include "ffi/operands.h"

namespace jk::offload {
namespace {

constexpr int64_t kAlignment = 64;
// As ROOM_IN_A_BLOCK in jaxopt_kernels/_offload/place.py.
constexpr int64_t kRoomInABlock = kBlock - kBlockHeader - kArrays * kAlignment;
constexpr int64_t kMostElements = int64_t{1} << 56;

int64_t total_bytes(const StoredLeaf& leaf, int64_t elements) {
  int64_t total = 0;
  for (int array = 0; array < kArrays; ++array) total += leaf.bytes(array, elements);
  return total;
}

int64_t elements_that_fit(const StoredLeaf& leaf, int64_t first, int64_t room) {
  const int64_t column = first % leaf.width;
  const int64_t rows = room / total_bytes(leaf, leaf.width);
  if (column == 0 && rows > 0) return std::min(rows * leaf.width, leaf.size - first);
  if (leaf.has_whole_rows) return 0;
  const int64_t tiles = room / total_bytes(leaf, std::min<int64_t>(kTileWidth, leaf.width));
  return std::min(tiles * kTileWidth, leaf.width - column);
}

}  // namespace

int64_t StoredLeaf::bytes(int array, int64_t elements) const {
  const std::optional<Dtype> dtype = dtypes[array];
  if (!dtype) return 0;
  if (is_scales(array)) elements = groups_before<kTileWidth>(elements, width);
  return bytes_before(*dtype, elements, width);
}

Layout::Layout(const int64_t* numbers, size_t count) {
  constexpr size_t kNumbersPerLeaf = 3 + kArrays;
  require(count % kNumbersPerLeaf == 1, "the layout has the wrong length");
  fingerprint = numbers[0];
  for (size_t start = 1; start < count; start += kNumbersPerLeaf) {
    const int64_t width = std::max(numbers[start + 1], -kMostElements);
    StoredLeaf leaf{numbers[start], std::abs(width), numbers[start + 2], {}, width < 0};
    for (int array = 0; array < kArrays; ++array) {
      const int64_t code = numbers[start + 3 + array];
      require(code <= static_cast<int64_t>(Dtype::kUint4), "the layout has an unknown dtype");
      // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): it is checked above.
      if (code >= 0) leaf.dtypes[array] = static_cast<Dtype>(code);
    }
    require(leaf.size > 0 && leaf.size < kMostElements && leaf.width > 0 &&
                leaf.size % leaf.width == 0 && total_bytes(leaf, leaf.width) > 0,
            "the layout has a leaf that cannot be stored");
    require(!leaf.has_whole_rows || total_bytes(leaf, leaf.width) <= kRoomInABlock,
            "the layout has a row that fits no block");
    leaves.push_back(leaf);
  }
}

int64_t Layout::count_blocks() const {
  int64_t blocks = 0;
  std::vector<Window> windows;
  for (Packer packer(*this); !packer.done(); ++blocks) {
    windows.clear();
    packer.pack(0, windows);
  }
  return blocks;
}

void Packer::pack(int64_t block_offset, std::vector<Window>& windows) {
  for (int64_t used = kBlockHeader; !done();) {
    const StoredLeaf& leaf = (*leaves_)[leaf_];
    const int64_t room = kBlock - used - kArrays * kAlignment;
    Window window{leaf_, element_, room > 0 ? elements_that_fit(leaf, element_, room) : 0, {}};
    if (window.count == 0) return;
    for (int array = 0; array < kArrays; ++array) {
      window.offsets[array] = block_offset + used;
      used += (leaf.bytes(array, window.count) + kAlignment - 1) / kAlignment * kAlignment;
    }
    windows.push_back(window);
    element_ += window.count;
    if (element_ == leaf.size) {
      ++leaf_;
      element_ = 0;
    }
  }
}

}  // namespace jk::offload

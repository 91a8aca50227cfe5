#include "offload/transfer.h"

#include "offload/copy.h"

namespace jk::offload {

void transfer(const Store& store, Handle& handle, const Pool::Lease& pool, bool writes,
              const Exchange& exchange) {
  // A block interleaves a leaf's arrays, so each array's bytes are gathered in a spare buffer.
  char* const staging = pool.buffer(kBuffers - 1);
  const auto move = [&](const Piece& piece, size_t begin, size_t end, int array) {
    const size_t leaf = piece.windows[begin].leaf;
    std::vector<Copy> copies;
    int64_t total = 0;
    for (size_t i = begin; i < end; ++i) {
      char* stored = piece.blocks + piece.windows[i].offsets[array];
      const int64_t bytes = store.layout.leaves[leaf].bytes(array, piece.windows[i].count);
      copies.push_back(writes ? Copy{stored, staging + total, bytes}
                              : Copy{staging + total, stored, bytes});
      total += bytes;
    }
    if (total == 0) return;
    if (!writes) copy_all(copies);
    exchange(leaf, array, staging, total);
    if (writes) copy_all(copies);
  };
  const auto visit = [&](const Piece& piece) {
    const std::vector<Window>& windows = piece.windows;
    for (size_t begin = 0, end = 0; begin < windows.size(); begin = end) {
      while (end < windows.size() && windows[end].leaf == windows[begin].leaf) ++end;
      for (int array = 0; array < kArrays; ++array) move(piece, begin, end, array);
    }
  };
  store.stream(handle, pool, {!writes, writes, kBuffers - 1, visit, 0, store.layout.leaves.size()});
}

}  // namespace jk::offload

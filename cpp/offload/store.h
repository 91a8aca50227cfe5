// A directory with two generations of a state. A pass reads one and writes the other, so that the
// state it started from stays whole, whatever happens to the pass or to its result.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "offload/layout.h"
#include "offload/pool.h"

namespace jk::offload {

// The array that stands for the state in JAX: see `Place.handle` in
// jaxopt_kernels/_offload/place.py.
struct Handle {
  static constexpr size_t kPlaceAt = 0, kTokenAt = 2, kInitialAt = 4;

  [[nodiscard]] uint64_t get(size_t at) const {
    return words.at(at) | (uint64_t{words.at(at + 1)} << 32);
  }
  void set(size_t at, uint64_t value) {
    words.at(at) = static_cast<uint32_t>(value);
    words.at(at + 1) = static_cast<uint32_t>(value >> 32);
  }

  std::vector<uint32_t> words;
};

// Some blocks in a buffer, and the windows in them.
struct Piece {
  char* blocks;
  int64_t bytes;
  std::vector<Window> windows;
};

struct Pass {
  bool reads;   // If not, the pieces start out as zeros.
  bool writes;  // If so, the handle then names what was written.
  int buffers;  // How many of the pool's it may use.
  std::function<void(const Piece&)> visit;
  // The span of leaves whose blocks this pass visits. A step of many leaves takes several passes,
  // over one span after another. Each needs the token of the new write, so until the last is done,
  // the handle holds that token at kPlaceAt, where the directory's id otherwise is.
  size_t first_leaf, end_leaf;
};

struct Store {
  // Makes the files that are missing, and checks the others.
  void reserve() const;

  // Visits the pieces in order, on this thread, while others read ahead and write behind.
  void stream(Handle& handle, const Pool::Lease& pool, const Pass& pass) const;

  std::string directory;
  Layout layout;
  int64_t budget;
};

}  // namespace jk::offload

#include "offload/store.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <random>

#include "ffi/operands.h"
#include "offload/generation.h"

namespace jk::offload {
namespace {

// The state before the first step is in no file: the handle holds its few values.
constexpr uint64_t kInitial = 0;

constexpr int64_t kSmallestPart = 8 * kBlock;

// As FILES in jaxopt_kernels/_offload/directories.py.
std::string path_of(const std::string& directory, int generation) {
  return directory + "/state-" + std::to_string(generation) + ".jkstate";
}

uint64_t fresh_token() {
  std::random_device random;
  return (uint64_t{random()} << 32) | random() | 1;
}

void fill_initial(const Layout& layout, const Handle& handle, const Piece& piece) {
  for (const Window& window : piece.windows) {
    const StoredLeaf& leaf = layout.leaves[window.leaf];
    for (int array = 0; array < kArrays; ++array) {
      const uint32_t word = handle.words.at(Handle::kInitialAt + leaf.kind * kArrays + array);
      auto* words = reinterpret_cast<uint32_t*>(piece.blocks + window.offsets[array]);
      if (word != 0) std::fill_n(words, (leaf.bytes(array, window.count) + 3) / 4, word);
    }
  }
}

// The blocks that hold any of a span of leaves.
struct Blocks {
  int64_t first, end;
  // Whether the first block also holds leaves from before the span.
  bool shares_first;
  // A packer whose next block is the first block.
  Packer packer;
};

Blocks blocks_of(const Layout& layout, const Pass& pass) {
  Blocks blocks{0, 0, false, Packer(layout)};
  std::vector<Window> windows;
  for (Packer packer(layout); !packer.done(); ++blocks.end) {
    windows.clear();
    packer.pack(0, windows);
    if (windows.front().leaf >= pass.end_leaf) break;
    if (windows.back().leaf < pass.first_leaf) {
      blocks.first = blocks.end + 1;
      blocks.packer = packer;
    } else if (windows.front().leaf < pass.first_leaf) {
      blocks.shares_first = true;
    }
  }
  return blocks;
}

}  // namespace

void Store::reserve() const {
  for (const int generation : {0, 1}) {
    Generation::create(path_of(directory, generation), layout);
    const Generation checked(path_of(directory, generation), layout, false);
  }
}

void Store::stream(Handle& handle, const Pool::Lease& pool, const Pass& pass) const {
  Generation first(path_of(directory, 0), layout, true);
  Generation second(path_of(directory, 1), layout, false);
  const uint64_t wanted = handle.get(Handle::kTokenAt);
  const Generation* source = nullptr;
  for (const Generation* generation : {&first, &second}) {
    if (wanted != kInitial && generation->token() == wanted) source = generation;
  }
  if (pass.reads && wanted != kInitial && source == nullptr) {
    throw Error("the state is out of date, or from another run: neither " + first.path() + " nor " +
                second.path() +
                " holds it. They keep only the last state written and the one it came from. Resume "
                "from a checkpoint of jk.save_offloaded");
  }
  const bool keeps_first =
      source != nullptr ? source == &first : first.sequence() > second.sequence();
  Generation& target = keeps_first ? second : first;
  const uint64_t sequence = std::max(first.sequence(), second.sequence()) + 1;
  const bool is_first = pass.first_leaf == 0;
  const bool is_last = pass.end_leaf == layout.leaves.size();
  const uint64_t token = is_first ? fresh_token() : handle.get(Handle::kPlaceAt);
  Blocks blocks = blocks_of(layout, pass);
  require(!is_last || blocks.end == target.blocks(), "the layout does not fit its fingerprint");
  if (pass.writes && is_first) target.mark(0, 0);

  // Large buffers are divided, since many small pieces stay in the cache and keep the disk busier.
  const int64_t parts = std::clamp<int64_t>(pool.bytes_each / kSmallestPart, 1, 4);
  const int64_t buffers = pass.buffers * parts;
  const int64_t stride = pool.bytes_each / kBlock / parts;
  const int64_t pieces = (blocks.end - blocks.first + stride - 1) / stride;
  const auto buffer_of = [&](int64_t piece) {
    return pool.memory + piece % buffers * stride * kBlock;
  };
  const auto start_of = [&](int64_t piece) { return blocks.first + piece * stride; };
  const auto blocks_in = [&](int64_t piece) {
    return std::min(stride, blocks.end - start_of(piece));
  };
  // Writes out the piece `done`, and fills its buffer with the next piece that uses it. A negative
  // `done` only fills a buffer for the first time.
  const auto recycle = [&](int64_t done) {
    if (done >= 0 && pass.writes)
      target.write(buffer_of(done), start_of(done), blocks_in(done), token);
    const int64_t next = done + buffers;
    if (next >= pieces) return;
    if (pass.reads && source != nullptr) {
      source->read(buffer_of(next), start_of(next), blocks_in(next));
    } else {
      std::memset(buffer_of(next), 0, blocks_in(next) * kBlock);
    }
  };
  // A future for each buffer, which is ready once that is filled. If anything throws, their
  // destructors wait for the threads before the files close.
  std::vector<std::future<void>> ready;
  ready.reserve(buffers);
  for (int64_t i = -buffers; i < 0; ++i)
    ready.push_back(std::async(std::launch::async, recycle, i));

  Piece piece{};
  for (int64_t index = 0; index < pieces; ++index) {
    piece.blocks = buffer_of(index);
    piece.bytes = blocks_in(index) * kBlock;
    piece.windows.clear();
    for (int64_t at = 0; at < piece.bytes; at += kBlock) blocks.packer.pack(at, piece.windows);
    std::future<void>& buffer_ready = ready[index % buffers];
    buffer_ready.get();
    // The checksums are verified here, not on the reading threads. Reads often end together, and
    // their checks would then compete for the cores and delay the piece that is needed first.
    if (pass.reads && source != nullptr)
      source->verify(piece.blocks, start_of(index), blocks_in(index), wanted);
    if (pass.reads && source == nullptr) fill_initial(layout, handle, piece);
    if (index == 0 && blocks.shares_first && pass.writes) {
      // This block also holds leaves of the pass before, which has stepped them and written the
      // block to the target. Read it from there, so that their new state is kept.
      target.read(piece.blocks, blocks.first, 1);
      target.verify(piece.blocks, blocks.first, 1, token);
    }
    pass.visit(piece);
    buffer_ready = std::async(std::launch::async, recycle, index);
  }
  for (std::future<void>& buffer_ready : ready) buffer_ready.get();
  if (!pass.writes) return;
  if (is_last) target.mark(token, sequence);
  handle.set(is_last ? Handle::kTokenAt : Handle::kPlaceAt, token);
}

}  // namespace jk::offload

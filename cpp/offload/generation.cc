#include "offload/generation.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>

namespace jk::offload {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr uint64_t kMagic = 0x45544154534B4A89;  // "\x89JKSTATE"
constexpr uint64_t kVersion = 1;

using Checksum = std::array<uint64_t, 2>;
constexpr int64_t kChecksumAt = 48;

struct Stamp {
  uint64_t token, block;
};

// Two sums, as in Fletcher's checksum: that of the 32-bit words, and that of each word times its
// distance from the end. Neither can overflow, so every change of one or two words is detected. It
// is fast enough to keep up with any disk.
Checksum checksum(const char* bytes, int64_t size) {
  using Pairs = uint64_t __attribute__((vector_size(16)));
  constexpr int64_t kVectors = 2;
  constexpr int64_t kBytesAhead = 2048;
  // Each lane adds up two neighbouring words as one 64-bit number, and also adds up the high words
  // alone. The sum of the low words follows from those two at the end, so the loop never has to
  // widen a word.
  struct {
    Pairs pairs, highs, pair_sums, high_sums;
  } running[kVectors] = {};
  for (const char* end = bytes + size; bytes < end;) {
    // What the disk has just written is in no cache. The address may be past the end, harmlessly.
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(bytes) + kBytesAhead));
#pragma GCC unroll 2
    for (auto& totals : running) {
      Pairs next;
      std::memcpy(&next, bytes, sizeof next);
      bytes += sizeof next;
      totals.pair_sums += totals.pairs += next;
      totals.high_sums += totals.highs += next >> 32;
    }
  }
  Checksum sums{};
  for (uint64_t lane = 0; lane < 2 * kVectors; ++lane) {
    const auto totals = running[lane / 2];
    const uint64_t words = (totals.pairs - (totals.highs << 32) + totals.highs)[lane % 2];
    const uint64_t word_sums =
        (totals.pair_sums - (totals.high_sums << 32) + totals.high_sums)[lane % 2];
    sums[0] += words;
    sums[1] += 4 * kVectors * word_sums - 2 * lane * words - totals.highs[lane % 2];
  }
  return sums;
}

// Writes the checksum into the bytes, at kChecksumAt. It is computed with zeros in that field.
// Returns what the field held before.
Checksum seal(char* bytes, int64_t size) {
  Checksum before{};
  std::memcpy(before.data(), bytes + kChecksumAt, sizeof before);
  std::memset(bytes + kChecksumAt, 0, sizeof before);
  std::memcpy(bytes + kChecksumAt, checksum(bytes, size).data(), sizeof before);
  return before;
}

bool is_intact(char* bytes, int64_t size) {
  const Checksum stored = seal(bytes, size);
  return std::memcmp(stored.data(), bytes + kChecksumAt, sizeof stored) == 0;
}

int64_t offset_of(int64_t block) { return kPage + block * kBlock; }

}  // namespace

void Generation::create(const std::string& path, const Layout& layout) {
  if (access(path.c_str(), F_OK) == 0) return;
  const File file(path + ".partial", File::Mode::kCreate);
  try {
    const int64_t blocks = layout.count_blocks();
    file.reserve(offset_of(blocks));
    write_header(file, {kMagic, kVersion, layout.fingerprint, static_cast<uint64_t>(blocks), 0, 0});
    if (std::rename(file.path().c_str(), path.c_str()) != 0) fail("create", path);
  } catch (const Error&) {
    unlink(file.path().c_str());
    throw;
  }
}

Generation::Generation(std::string path, const Layout& layout, bool lock)
    : file_(std::move(path), File::Mode::kDirect) {
  if (lock) file_.lock();
  const auto check = [&](bool condition, const std::string& problem) {
    if (!condition) throw Error(file_.path() + " " + problem);
  };
  check(file_.size() >= kPage, "is truncated, or is not a file of offloaded state");
  alignas(kPage) char page[kPage];
  file_.read(page, kPage, 0);
  std::memcpy(&header_, page, sizeof header_);
  check(header_.magic == kMagic, "is not a file of offloaded state");
  check(header_.version == kVersion, "has format version " + std::to_string(header_.version) +
                                         ", which needs a newer jaxopt_kernels");
  check(is_intact(page, kPage), "has a corrupted header");
  check(header_.fingerprint == layout.fingerprint,
        "belongs to another optimizer or other parameters, or to another split of them; use "
        "another directory, or delete it "
        "with jk.remove_offloaded");
  check((file_.size() - kPage) / kBlock >= blocks(), "is truncated");
}

void Generation::write_header(const File& file, const Header& header) {
  static_assert(sizeof header == kChecksumAt);
  alignas(kPage) char page[kPage] = {};
  std::memcpy(page, &header, sizeof header);
  seal(page, kPage);
  file.write(page, kPage, 0);
}

void Generation::mark(uint64_t token, uint64_t sequence) {
  header_.token = token;
  header_.sequence = sequence;
  write_header(file_, header_);
}

void Generation::read(char* blocks, int64_t first, int64_t count) const {
  file_.read(blocks, count * kBlock, offset_of(first));
}

void Generation::verify(char* blocks, int64_t first, int64_t count, uint64_t token) const {
  for (int64_t block = first; block < first + count; ++block, blocks += kBlock) {
    const Stamp stamp{token, static_cast<uint64_t>(block)};
    if (std::memcmp(blocks, &stamp, sizeof stamp) != 0 || !is_intact(blocks, kBlock))
      throw Error(path() + " is corrupted in the block at byte " +
                  std::to_string(offset_of(block)));
  }
}

void Generation::write(char* blocks, int64_t first, int64_t count, uint64_t token) const {
  for (int64_t i = 0; i < count; ++i) {
    const Stamp stamp{token, static_cast<uint64_t>(first + i)};
    std::memcpy(blocks + i * kBlock, &stamp, sizeof stamp);
    seal(blocks + i * kBlock, kBlock);
  }
  file_.write(blocks, count * kBlock, offset_of(first));
}

}  // namespace jk::offload

#include "cpu/sort.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "core/bags.h"

namespace jk {
namespace {

// A pass writes to this many places at once, which should all stay in the cache.
constexpr int kMaxDigitBits = 11;

// By the high half of each key.
uint64_t* radix_sort(uint64_t* keys, uint64_t* spare, int64_t count, int bits) {
  const int passes = (bits + kMaxDigitBits - 1) / kMaxDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  std::vector<uint32_t> places(mask + 1);
  for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
    std::fill(places.begin(), places.end(), 0);
    for (int64_t i = 0; i < count; ++i) ++places[(keys[i] >> shift) & mask];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), uint32_t{0});
    for (int64_t i = 0; i < count; ++i) spare[places[(keys[i] >> shift) & mask]++] = keys[i];
    std::swap(keys, spare);
  }
  return keys;
}

}  // namespace

int64_t sort_ids(const Bags& bags, int64_t table_rows, int32_t* rows, int32_t* sources,
                 float* weights) {
  // A key is a row and a bag; or with weights a row and a position, whose bag waits in `rows`.
  const std::unique_ptr<uint64_t[]> keys(new uint64_t[2 * bags.positions]);
  const bool weighted = bags.weights != nullptr;
  int64_t count = 0;
  int64_t largest = -1;
  for (int64_t bag = 0, position = 0; bag < bags.count; ++bag) {
    const Positions own = positions_of(bags, bag);
    // Never backwards, so that no position is taken twice.
    for (position = std::max(position, own.begin); position < own.end; ++position) {
      const int64_t id = id_at(bags, position);
      largest = std::max(largest, id);
      if (!is_below(id, table_rows)) continue;
      keys[count++] = static_cast<uint64_t>(id << 32 | (weighted ? position : bag));
      if (weighted) rows[position] = static_cast<int32_t>(bag);
    }
  }

  const int bits = 64 - __builtin_clzll(static_cast<uint64_t>(table_rows));
  const uint64_t* sorted = radix_sort(keys.get(), keys.get() + bags.positions, count, bits);
  for (int64_t i = 0; i < count; ++i) {
    const auto low = static_cast<int32_t>(sorted[i] & UINT32_MAX);
    sources[i] = weighted ? rows[low] : low;
    if (weighted) weights[i] = bags.weights[low];
  }
  for (int64_t i = 0; i < count; ++i) rows[i] = static_cast<int32_t>(sorted[i] >> 32);
  std::fill(rows + count, rows + bags.positions, static_cast<int32_t>(table_rows));
  std::fill(sources + count, sources + bags.positions, 0);
  if (weighted) std::fill(weights + count, weights + bags.positions, 0.0F);
  return largest;
}

}  // namespace jk

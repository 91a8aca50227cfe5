#include "cpu/sort.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <type_traits>

#include "core/bags.h"

namespace jk {
namespace {

// A pass of the radix sort writes to up to 2^kMostDigitBits places at once, which should all stay
// in the cache.
constexpr int kMostDigitBits = 11;
constexpr int kMostPasses = 3;

struct Entry {
  int32_t row, source;
};

struct WeightedEntry : Entry {
  float weight;
};

struct Gathered {
  int64_t entries = 0;  // In the stretch.
  int64_t before = 0;   // In the rows before it.
  int64_t largest_id = -1;
};

// Copies the ids that are in a bag and in the rows [first, first + rows). It writes every id, but
// advances past it only if it is in those rows, because a CPU could not predict a branch on that.
template <class Id, class AnyEntry>
Gathered gather(const Bags bags, int64_t first, int64_t rows, AnyEntry* to, Gathered so_far) {
  const Id* ids = static_cast<const Id*>(bags.ids);
  for (int64_t bag = 0, position = 0; bag < bags.count; ++bag) {
    const Positions in_bag = positions_of(bags, bag);
    const int32_t source = row_of_bag(bags, bag);
    // The position never moves backwards, so none is taken twice even if bags overlap.
    for (position = std::max(position, in_bag.begin); position < in_bag.end; ++position) {
      const auto id = static_cast<uint64_t>(ids[position]);  // A negative one becomes huge.
      const uint64_t shown = std::is_signed_v<Id> ? id : std::min<uint64_t>(id, INT64_MAX);
      so_far.largest_id = std::max(so_far.largest_id, static_cast<int64_t>(shown));
      AnyEntry& entry = to[so_far.entries];
      entry.row = static_cast<int32_t>(id), entry.source = source;
      if constexpr (std::is_same_v<AnyEntry, WeightedEntry>)
        entry.weight = bags.weights != nullptr ? bags.weights[position] : 1.0F;
      so_far.entries += static_cast<int64_t>(id - first < static_cast<uint64_t>(rows));
      so_far.before += static_cast<int64_t>(id < static_cast<uint64_t>(first));
    }
  }
  return so_far;
}

// A radix sort, from the lowest digit of `row - first`. Returns the array that has the result.
template <int kPasses, class AnyEntry>
const AnyEntry* radix_sort(AnyEntry* from, AnyEntry* to, int64_t count, int32_t first, int bits) {
  const int digit_bits = (bits + kPasses - 1) / kPasses;
  const int32_t digits = 1 << digit_bits;
  const auto digit = [=](const Entry& entry, int pass) {
    return pass * digits + ((entry.row - first) >> (pass * digit_bits) & (digits - 1));
  };
  std::array<uint32_t, kPasses << kMostDigitBits> places;
  std::fill_n(places.begin(), kPasses * digits, 0);
  for (int64_t i = 0; i < count; ++i) {
    for (int pass = 0; pass < kPasses; ++pass) ++places[digit(from[i], pass)];
  }
  for (int pass = 0; pass < kPasses; ++pass) {
    uint32_t* begin = places.data() + int64_t{pass} * digits;
    if (count == 0 || places[digit(from[0], pass)] == count) continue;  // All have this digit.
    std::exclusive_scan(begin, begin + digits, begin, uint32_t{0});
    for (int64_t i = 0; i < count; ++i) to[places[digit(from[i], pass)]++] = from[i];
    std::swap(from, to);
  }
  return from;
}

template <class AnyEntry>
int64_t sort_as(const std::vector<Bags>& features, int64_t table_rows, Entries sorted,
                Stretch stretch) {
  const int64_t first = table_rows * stretch.number / stretch.count;
  const int64_t rows = table_rows * (stretch.number + 1) / stretch.count - first;
  int64_t positions = 0;
  for (const Bags& bags : features) positions += bags.positions;

  const std::unique_ptr<AnyEntry[]> entries(new AnyEntry[positions]);
  constexpr std::array kGatherers{gather<int32_t, AnyEntry>, gather<uint32_t, AnyEntry>,
                                  gather<int64_t, AnyEntry>, gather<uint64_t, AnyEntry>};
  Gathered found;
  for (const Bags& bags : features)
    found = kGatherers[static_cast<int>(bags.id_type)](bags, first, rows, entries.get(), found);

  const std::unique_ptr<AnyEntry[]> spare(new AnyEntry[found.entries]);
  constexpr std::array kSorts{radix_sort<1, AnyEntry>, radix_sort<2, AnyEntry>,
                              radix_sort<kMostPasses, AnyEntry>};
  const int bits = 64 - __builtin_clzll(static_cast<uint64_t>(std::max<int64_t>(rows - 1, 1)));
  const AnyEntry* result = kSorts[(bits - 1) / kMostDigitBits](
      entries.get(), spare.get(), found.entries, static_cast<int32_t>(first), bits);
  for (int64_t i = 0; i < found.entries; ++i) {
    sorted.rows[found.before + i] = result[i].row;
    sorted.sources[found.before + i] = result[i].source;
    if constexpr (std::is_same_v<AnyEntry, WeightedEntry>)
      sorted.weights[found.before + i] = result[i].weight;
  }

  if (stretch.number + 1 == stretch.count) {
    const int64_t end = found.before + found.entries;
    std::fill(sorted.rows + end, sorted.rows + positions, static_cast<int32_t>(table_rows));
    std::fill(sorted.sources + end, sorted.sources + positions, 0);
    if (sorted.weights != nullptr) std::fill(sorted.weights + end, sorted.weights + positions, 0);
  }
  return found.largest_id;
}

}  // namespace

int64_t sort_ids(const std::vector<Bags>& features, int64_t table_rows, Entries sorted,
                 Stretch stretch) {
  const auto sort = sorted.weights != nullptr ? sort_as<WeightedEntry> : sort_as<Entry>;
  return sort(features, table_rows, sorted, stretch);
}

}  // namespace jk

#include "cpu/sort.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>

#include "core/bags.h"

namespace jk {
namespace {

// A pass writes to 2^this places at once, which should all stay in the cache.
constexpr int kMostDigitBits = 11;
constexpr int kMostPasses = 3;

struct Entry {
  int32_t row, source;
  float weight;
};

// Calls visit(entry) for each id that is in a bag and in the table. Returns the largest in any bag.
template <class Visit>
int64_t for_each_id(const std::vector<Bags>& features, int64_t table_rows, Visit visit) {
  int64_t largest = -1;
  for (const Bags& feature : features) {
    const Bags bags = feature;  // A copy, which no store can change, stays in registers.
    for (int64_t bag = 0, position = 0; bag < bags.count; ++bag) {
      const Positions own = positions_of(bags, bag);
      // Never backwards, so that no position is taken twice.
      for (position = std::max(position, own.begin); position < own.end; ++position) {
        const int64_t id = id_at(bags, position);
        largest = std::max(largest, id);
        if (!is_below(id, table_rows)) continue;
        visit(Entry{static_cast<int32_t>(id), row_of_bag(bags, bag),
                    bags.weights != nullptr ? bags.weights[position] : 1.0F});
      }
    }
  }
  return largest;
}

void put(Entries to, uint32_t place, Entry entry) {
  to.rows[place] = entry.row;
  to.sources[place] = entry.source;
  if (to.weights != nullptr) to.weights[place] = entry.weight;
}

Entry get(Entries from, int64_t place) {
  return {from.rows[place], from.sources[place], from.weights != nullptr ? from.weights[place] : 1};
}

struct Found {
  int64_t entries, largest_id;
};

// A radix sort, from the lowest digit. The first pass reads the ids, and the last writes `sorted`.
template <int kPasses>
Found radix_sort(const std::vector<Bags>& features, int64_t table_rows, int bits, Entries sorted) {
  const int digit_bits = (bits + kPasses - 1) / kPasses;
  const int32_t digits = 1 << digit_bits;
  const auto digit = [=](int32_t row, int pass) {
    return pass * digits + (row >> (pass * digit_bits) & (digits - 1));
  };
  std::array<uint32_t, kPasses << kMostDigitBits> places;
  std::fill_n(places.begin(), kPasses * digits, 0);
  const int64_t largest = for_each_id(features, table_rows, [&](Entry entry) {
    for (int pass = 0; pass < kPasses; ++pass) ++places[digit(entry.row, pass)];
  });
  const int64_t count = std::accumulate(places.begin(), places.begin() + digits, int64_t{0});
  for (uint32_t* own = places.data(); own < places.data() + kPasses * digits; own += digits)
    std::exclusive_scan(own, own + digits, own, uint32_t{0});

  const std::unique_ptr<Entry[]> spare(kPasses > 1 ? new Entry[count] : nullptr);
  const auto to_spare = [&](Entry entry, int pass) {
    spare[places[digit(entry.row, pass)]++] = entry;
  };
  const auto to_sorted = [&](Entry entry, int pass) {
    put(sorted, places[digit(entry.row, pass)]++, entry);
  };
  for_each_id(features, table_rows,
              [&](Entry entry) { kPasses == 2 ? to_spare(entry, 0) : to_sorted(entry, 0); });
  if constexpr (kPasses == kMostPasses) {
    for (int64_t i = 0; i < count; ++i) to_spare(get(sorted, i), 1);
  }
  if constexpr (kPasses > 1) {
    for (int64_t i = 0; i < count; ++i) to_sorted(spare[i], kPasses - 1);
  }
  return {count, largest};
}

}  // namespace

int64_t sort_ids(const std::vector<Bags>& features, int64_t table_rows, Entries sorted) {
  constexpr std::array kSorts{radix_sort<1>, radix_sort<2>, radix_sort<kMostPasses>};
  const int bits = 64 - __builtin_clzll(static_cast<uint64_t>(table_rows - 1) | 1U);
  const Found found = kSorts[(bits - 1) / kMostDigitBits](features, table_rows, bits, sorted);
  int64_t positions = 0;
  for (const Bags& bags : features) positions += bags.positions;
  for (int64_t place = found.entries; place < positions; ++place)
    put(sorted, place, {static_cast<int32_t>(table_rows), 0, 0});
  return found.largest_id;
}

}  // namespace jk

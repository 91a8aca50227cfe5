#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace jk {

// Lays the leaves end to end and cuts them into equal chunks, one for each task. The cuts depend
// on the sizes alone, never on the number of threads.
template <class AnyLeaf>
class Chunks {
 public:
  // About 100 microseconds of work: enough to repay waking a thread, and so little that none
  // waits long for the last one.
  static constexpr int64_t kElements = int64_t{1} << 17;
  // A leaf counts as a multiple of this, so that a cut splits no vector and no cache line.
  static constexpr int64_t kAlignment = 64;

  explicit Chunks(const std::vector<AnyLeaf>& leaves) : leaves_(leaves) {
    starts_.reserve(leaves.size());
    for (const AnyLeaf& leaf : leaves) {
      starts_.push_back(total_);
      total_ += (leaf.size + kAlignment - 1) / kAlignment * kAlignment;
    }
  }

  [[nodiscard]] int64_t count() const { return (total_ + kElements - 1) / kElements; }

  // Calls visit(leaf, begin, end) for each piece of the chunk, in order.
  template <class Visit>
  void for_each_piece(int64_t chunk, Visit visit) const {
    const int64_t begin = chunk * kElements;
    const int64_t end = begin + kElements;
    size_t i = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
    for (; i < starts_.size() && starts_[i] < end; ++i) {
      visit(leaves_[i], std::max<int64_t>(begin - starts_[i], 0),
            std::min(end - starts_[i], leaves_[i].size));
    }
  }

 private:
  const std::vector<AnyLeaf>& leaves_;
  std::vector<int64_t> starts_;
  int64_t total_ = 0;
};

}  // namespace jk

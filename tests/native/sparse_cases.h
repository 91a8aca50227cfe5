// Random bags, many of whose ids and bounds are out of range: see cases.h.
#pragma once

#include <algorithm>

#include "cases.h"
#include "core/sparse.h"
#include "cpu/sort.h"

namespace jk::testing {

inline constexpr int64_t kWidths[] = {1, 13, 32, 64, 100, 128, 131, 300};

class SparseCase {
 public:
  static constexpr int64_t kRows = 37;

  SparseCase(Arrays& arrays, int variant)
      : arrays_(arrays),
        variant_(variant),
        width_(kWidths[variant % 8]),
        dtype_(kDtypes[variant % 3]) {
    std::mt19937 random(variant);
    const int64_t positions = 1 + random() % 600;
    const int32_t wild[] = {-1, kRows, INT32_MAX, INT32_MIN};
    for (int64_t i = 0; i < positions; ++i) {
      const auto kind = random() % 8;
      ids_.push_back(kind == 0  ? wild[random() % 4]
                     : kind < 5 ? 5
                                : static_cast<int32_t>(random() % kRows));
    }
    for (int32_t end = -3; end < positions + 9;) {
      starts_.push_back(end);
      ends_.push_back(end += static_cast<int32_t>(random() % 12));
    }
    for (auto* column : {&ids_, &starts_, &ends_}) column->shrink_to_fit();
    const auto count = static_cast<int64_t>(ends_.size());
    bags_ = {ids_.data(),
             IdType::kInt32,
             positions,
             variant % 2 == 0 ? floats(positions) : nullptr,
             starts_.data(),
             ends_.data(),
             count,
             0,
             0,
             1};

    rows_.resize(positions);
    sources_.resize(positions);
    members_.resize(count);
    float* weights = bags_.weights != nullptr ? floats(positions) : nullptr;
    for (int stretch = variant % 4; stretch >= 0; --stretch)
      sort_ids({bags_}, kRows, {rows_.data(), sources_.data(), weights},
               {stretch, variant % 4 + 1});
    const Stream values{arrays.random(count * width_, dtype_, false, true), nullptr, dtype_};
    sorted_ = {rows_.data(), sources_.data(),
               weights,      positions,
               values,       width_,
               count,        kRows,
               width_,       floats((positions / kSegment + 1) * width_)};
  }

  [[nodiscard]] const SortedRows& sorted() const { return sorted_; }

  // Some are negative, and they add up to more than the ids.
  Lengths lengths() {
    const auto size = static_cast<int64_t>(ids_.size());
    auto* bounds = reinterpret_cast<int32_t*>(floats(2 * size));
    const int64_t runs = size % 2 == 0 ? 2 : 1;
    for (const int32_t id : ids_) lengths_.push_back(id % 7);
    return {lengths_.data(), bounds, bounds + size, runs, size / runs, size};
  }

  BagCall bag_call() {
    return {bags_,          table(kRows * width_, dtype_), kRows,
            width_,         floats(bags_.count * width_),  width_,
            members_.data()};
  }

  template <class Rule>
  SparseCall step_call(int rule) {
    Leaf leaf{};
    leaf.size = kRows * width_;
    leaf.scalars = arrays_.scalars({0.7F, 0.01F, 0.1F, 0.9F, 0.3F, 0.01F, 1e-3F, 1.0F});
    leaf.param = table(leaf.size, dtype_);
    if (variant_ % 5 == 0) leaf.update = table(leaf.size, Dtype::kFloat32);
    for (int slot = 0; slot < Rule::kSlots; ++slot) {
      leaf.state[slot] =
          kIsRowwise<Rule> ? table(kRows, Dtype::kFloat32) : table(leaf.size, dtype_);
    }
    if (variant_ >= 24)
      make_precise(leaf, arrays_, kIsRowwise<Rule> ? 0 : Rule::kSlots, width_, variant_ / 3);
    return {rule, variant_ % 7 == 0, sorted_, leaf, {}};
  }

 private:
  float* floats(int64_t size) {
    return static_cast<float*>(arrays_.random(size, Dtype::kFloat32, false, true));
  }

  Stream table(int64_t size, Dtype dtype) {
    void* data = arrays_.random(size, dtype, true, true);
    return {data, data, dtype};
  }

  Arrays& arrays_;
  int variant_;
  int64_t width_;
  Dtype dtype_;
  std::vector<int32_t> ids_, lengths_, starts_, ends_, rows_, sources_, members_;
  Bags bags_{};
  SortedRows sorted_{};
};

}  // namespace jk::testing

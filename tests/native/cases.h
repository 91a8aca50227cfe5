// Inputs for the native checks: arrays with nothing to spare at either end, so that
// AddressSanitizer sees any stray access, and values that reach every branch of a conversion.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "core/leaf.h"
#include "core/rules.h"

namespace jk::testing {

inline constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16};
inline constexpr int64_t kSizes[] = {1,  7,  8,    9,    15,   16,   17,  31,
                                     32, 33, 1023, 1024, 1025, 4099, 8192};

template <class... Rules>
std::vector<int> slots_of(RuleList<Rules...> /*rules*/) {
  return {Rules::kSlots...};
}

class Arrays {
 public:
  // Mostly values near 1, and unless `tame`, one in eight of arbitrary bits.
  void* random(int64_t size, Dtype dtype, bool positive = false, bool tame = false) {
    const int width = dtype == Dtype::kFloat32 ? 4 : 2;
    // Now and then not aligned to 16 bytes, as a slice of a larger buffer would be.
    const int skipped = generator_() % 32 == 0 ? width : 0;
    Array& array = arrays_.emplace_back(Array{std::vector<uint8_t>(skipped + size * width), dtype});
    for (int64_t i = 0; i < size; ++i) {
      auto bits = static_cast<uint32_t>(generator_());
      if (tame || generator_() % 8 != 0) bits = (bits & 0x83FFFFFFU) | 0x3C000000U;
      if (positive) bits &= ~kSignBit;
      if (width == 2) bits >>= 16;
      std::memcpy(&array.bytes[skipped + i * width], &bits, width);
    }
    return array.bytes.data() + skipped;
  }

  const float* scalars(std::vector<float> values) {
    return scalars_.emplace_back(std::move(values)).data();
  }

  // Of every array, with all NaNs alike: their sign and payload depend on the processor.
  [[nodiscard]] uint64_t digest() const {
    uint64_t hash = 0;
    for (const Array& array : arrays_) {
      const size_t width = array.dtype == Dtype::kFloat32 ? 4 : 2;
      const uint32_t infinity = array.dtype == Dtype::kFloat16 ? 0x7C000000U : kInfinityBits;
      for (size_t i = 0; i < array.bytes.size(); i += width) {
        uint32_t bits = 0;
        std::memcpy(&bits, &array.bytes[i], width);
        if (width == 2) bits <<= 16;
        hash = mix(hash, (bits & ~kSignBit) > infinity ? ~0U : bits);
      }
    }
    return hash;
  }

  static uint64_t mix(uint64_t hash, uint64_t value) {
    const uint64_t product = (hash ^ value) * 0x9E3779B97F4A7C15U;
    return product ^ (product >> 29);
  }

 private:
  struct Array {
    std::vector<uint8_t> bytes;
    Dtype dtype;
  };

  std::deque<Array> arrays_;
  std::deque<std::vector<float>> scalars_;
  std::mt19937 generator_;
};

// Leaves of every size and mix of dtypes, in place and not, with each set of optional streams.
inline std::vector<DenseLeaf> dense_leaves(Arrays& arrays, int slots) {
  const float* rows[] = {
      arrays.scalars(
          {0.7F, 0.01F, 0.1F, 0.9F, 0.3F, 0.99F, 0.01F, 1e-8F, 1e-9F, 1.5F, 0.2F, 9.0F, 1.0F}),
      arrays.scalars(
          {1.0F, 0.5F, 0.0F, 0.0F, 0.5F, 0.9F, 0.1F, 1e-3F, 0.0F, 1.0F, 0.0F, 1.0F, 0.0F}),
  };
  std::vector<DenseLeaf> leaves;
  for (int mix = 0; mix < 27; ++mix) {
    for (const int64_t size : kSizes) {
      const size_t variant = leaves.size();
      const auto stream = [&](Dtype dtype, bool positive) {
        void* in = arrays.random(size, dtype, positive);
        return Stream{in, variant % 3 == 0 ? arrays.random(size, dtype) : in, dtype};
      };
      DenseLeaf leaf{};
      leaf.size = size;
      leaf.scalars = rows[variant / 5 % 2];
      const Dtype dtype = kDtypes[mix % 3];
      leaf.gradient = {arrays.random(size, dtype), nullptr, dtype};
      if (variant % 5 != 0) leaf.param = stream(kDtypes[mix / 3 % 3], false);
      if (variant % 5 == 1) leaf.param.out = nullptr;
      if (variant % 5 < 3) leaf.update = {nullptr, arrays.random(size, dtype), dtype};
      for (int slot = 0; slot < slots; ++slot) leaf.state[slot] = stream(kDtypes[mix / 9], true);
      leaves.push_back(leaf);
    }
  }
  return leaves;
}

// More leaves than one CUDA launch takes.
inline std::vector<NormLeaf> norm_leaves(Arrays& arrays) {
  std::vector<NormLeaf> leaves;
  for (int round = 0; round < 15; ++round) {
    for (const int64_t size : kSizes) {
      const Dtype dtype = kDtypes[round % 3];
      leaves.push_back(
          {size + round, {arrays.random(size + round, dtype, false, true), nullptr, dtype}});
    }
  }
  return leaves;
}

}  // namespace jk::testing

// Half a warp as a team, for dense tiles: see core/tile.h. A lane holds eight elements, in
// runs of kRun neighbours that it reaches in one access each.
#pragma once

#include <type_traits>

#include "core/tile.h"
#include "launch.cuh"

namespace jk::cuda {

// With kWhole, every tile is taken to be full and aligned, and both halves of a warp to have one.
template <bool kWhole, int kRun = kGroup>
struct HalfWarpTeam {
  static_assert(kWhole || kRun == kGroup);
  using V = float;
  static constexpr int kVectors = kGroup;
  static constexpr int kMembers = kTileWidth / kVectors;

  static JK_DEVICE constexpr int vectors(int /*count*/) { return kVectors; }
  static JK_DEVICE int element(int k) {
    return (k / kRun * kMembers + static_cast<int>(threadIdx.x % kMembers)) * kRun + k % kRun;
  }
  static JK_DEVICE uint32_t places(int k) { return element(k); }
  static JK_DEVICE bool leads() { return element(0) == 0; }
  static JK_DEVICE void sync() { __syncwarp(members()); }

  template <class Visit>
  static JK_DEVICE void read(const void* data, Dtype dtype, int64_t index, int count, Visit visit) {
    if (dtype == Dtype::kFloat32) {
      read_bits<uint32_t>(data, index, count,
                          [&](int k, uint32_t bits) { visit(k, bit_cast<float>(bits)); });
      return;
    }
    const auto halves = load<uint16_t>(data, index, count);
    if (dtype == Dtype::kBfloat16) {
      halves.each([&](int k, uint32_t bits) { visit(k, widen(bits, Dtype::kBfloat16)); });
    } else {
      halves.each([&](int k, uint32_t bits) { visit(k, widen(bits, Dtype::kFloat16)); });
    }
  }

  template <class Value>
  static JK_DEVICE void write(void* data, Dtype dtype, int64_t index, int count, Value value) {
    if (dtype == Dtype::kFloat32) {
      write_bits<uint32_t>(data, index, count, [&](int k) { return bits_of(value(k)); });
      return;
    }
    const auto packed = [&](Dtype known) {
      Words<uint16_t> all;
#pragma unroll
      for (int k = 0; k < kVectors; k += 2)
        all.words[k / 2] = narrow_pair(value(k), value(k + 1), known);
      return all;
    };
    store(data, index, count,
          dtype == Dtype::kBfloat16 ? packed(Dtype::kBfloat16) : packed(Dtype::kFloat16));
  }

  template <class Element, class Visit>
  static JK_DEVICE void read_bits(const void* data, int64_t index, int count, Visit visit) {
    load<Element>(data, index, count).each(visit);
  }

  template <class Element, class Value>
  static JK_DEVICE void write_bits(void* data, int64_t index, int count, Value value) {
    store(data, index, count, Words<Element>::of(value));
  }

  // A lane's elements are one word.
  template <class Visit>
  static JK_DEVICE void read_packed(const uint32_t* words, int count, Visit visit) {
    const uint32_t word = kWhole || element(0) < count ? words[threadIdx.x % kMembers] : 0U;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) visit(k, word >> (4 * k) & 15U);
  }

  template <class Value>
  static JK_DEVICE void write_packed(uint32_t* words, int count, Value value) {
    uint32_t word = 0;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) word |= value(k) << (4 * k);
    if (kWhole || element(0) < count) words[threadIdx.x % kMembers] = word;
  }

  static JK_DEVICE uint32_t largest(uint32_t bits) {
#pragma unroll
    for (int distance = kMembers / 2; distance > 0; distance /= 2) {
      const uint32_t other = __shfl_xor_sync(members(), bits, distance);
      bits = other > bits ? other : bits;
    }
    return bits;
  }

 private:
  static JK_DEVICE unsigned members() {
    return kWhole ? kWholeWarp : 0xFFFFU << (threadIdx.x & kMembers);
  }

  // A lane's elements, as they lie in memory.
  template <class Element>
  struct alignas(sizeof(Element) == 1 ? 8 : 16) Words {
    static constexpr int kBits = 8 * sizeof(Element);
    static constexpr int kPerWord = 32 / kBits;
    uint32_t words[kVectors / kPerWord];

    template <class Value>
    static JK_DEVICE Words of(Value value) {
      Words all{};
#pragma unroll
      for (int k = 0; k < kVectors; ++k)
        all.words[k / kPerWord] |= uint32_t{value(k)} << (k % kPerWord * kBits);
      return all;
    }

    template <class Visit>
    JK_DEVICE void each(Visit visit) const {
#pragma unroll
      for (int k = 0; k < kVectors; ++k)
        visit(k, uint32_t{static_cast<Element>(words[k / kPerWord] >> (k % kPerWord * kBits))});
    }
  };

  // Stored by `__stwb`, since the compiler may split an assignment into words.
  template <class Element, size_t kBytes = kRun * sizeof(Element)>
  using Run = std::conditional_t<kBytes == sizeof(uint4), uint4, uint2>;

  template <class Element>
  static JK_DEVICE bool is_whole(const Element* first, int count) {
    return element(0) + kVectors <= count &&
           reinterpret_cast<uintptr_t>(first) % alignof(Words<Element>) == 0;
  }

  template <class Element>
  static JK_DEVICE Words<Element> load(const void* data, int64_t index, int count) {
    const Element* first = static_cast<const Element*>(data) + index + element(0);
    if constexpr (kWhole) {
      Words<Element> all;
#pragma unroll
      for (int run = 0; run < kVectors / kRun; ++run) {
        reinterpret_cast<Run<Element>*>(all.words)[run] =
            *reinterpret_cast<const Run<Element>*>(first + run * kRun * kMembers);
      }
      return all;
    }
    if (is_whole(first, count)) return *reinterpret_cast<const Words<Element>*>(first);
    return Words<Element>::of([&](int k) { return element(k) < count ? first[k] : Element{}; });
  }

  template <class Element>
  static JK_DEVICE void store(void* data, int64_t index, int count, const Words<Element>& all) {
    Element* first = static_cast<Element*>(data) + index + element(0);
    if constexpr (kWhole) {
#pragma unroll
      for (int run = 0; run < kVectors / kRun; ++run) {
        __stwb(reinterpret_cast<Run<Element>*>(first + run * kRun * kMembers),
               reinterpret_cast<const Run<Element>*>(all.words)[run]);
      }
      return;
    }
    if (is_whole(first, count)) {
      *reinterpret_cast<Words<Element>*>(first) = all;
      return;
    }
    all.each([&](int k, uint32_t bits) {
      if (element(k) < count) first[k] = static_cast<Element>(bits);
    });
  }
};

}  // namespace jk::cuda

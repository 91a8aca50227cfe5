// Inputs for the native checks: arrays with nothing to spare at either end, so that
// AddressSanitizer sees any stray access, and values that reach every branch of a conversion.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "core/leaf.h"
#include "core/rules.h"
#include "core/tape.h"
#include "core/tile.h"

namespace jk::testing {

inline constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16};
inline constexpr bool kTrue = true;
inline constexpr int64_t kSizes[] = {1,  7,  8,    9,    15,   16,   17,  31,
                                     32, 33, 1023, 1024, 1025, 4099, 8192};

template <class... Rules>
std::vector<int> slots_of(RuleList<Rules...> /*rules*/) {
  return {Rules::kSlots...};
}

inline bool is_float(Dtype dtype) { return dtype <= Dtype::kFloat16; }

class Arrays {
 public:
  // Mostly values near 1, and unless `tame`, one in eight of arbitrary bits.
  void* random(int64_t size, Dtype dtype, bool positive = false, bool tame = false) {
    const auto width = static_cast<int>(byte_width(dtype));
    // Now and then not aligned to 16 bytes, as a slice of a larger buffer would be.
    const int skipped = generator_() % 32 == 0 ? width : 0;
    Array& array = arrays_.emplace_back(Array{std::vector<uint8_t>(skipped + size * width), dtype});
    for (int64_t i = 0; i < size; ++i) {
      auto bits = static_cast<uint32_t>(generator_());
      if (is_float(dtype) && (tame || generator_() % 8 != 0))
        bits = (bits & 0x83FFFFFFU) | 0x3C000000U;
      if (positive) bits &= ~kSignBit;
      bits >>= 32 - 8 * width;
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
      const size_t width = byte_width(array.dtype);
      const uint32_t infinity = array.dtype == Dtype::kFloat16 ? 0x7C000000U : kInfinityBits;
      for (size_t i = 0; i < array.bytes.size(); i += width) {
        uint32_t bits = 0;
        std::memcpy(&bits, &array.bytes[i], width);
        if (width == 2) bits <<= 16;
        hash = mix(hash, is_float(array.dtype) && (bits & ~kSignBit) > infinity ? ~0U : bits);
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

// Gives a leaf of rows `width` long one of the low-precision modes. Its values must be tame: a
// NaN's remainder and code are its payload, which differs between processors.
inline void make_precise(Leaf& leaf, Arrays& arrays, int slots, int64_t width, int variant,
                         Sharing sharing = Sharing::kNone) {
  // A shard starts at a multiple of its width, and so on a word if its rows are whole words.
  static const uint32_t keys[][3] = {
      {12345, 678, 64}, {12345, 678, 120}, {12345, 678, 255}, {12345, 678, 3}};
  const auto in_place = [&](int64_t size, Dtype dtype) {
    void* data = arrays.random(size, dtype, true, true);
    return Stream{data, data, dtype};
  };
  leaf.precise = true;
  leaf.rounding = static_cast<Rounding>(variant % 3);
  leaf.scaled = slots > 0 && variant % 4 > 1;
  leaf.sharing = leaf.scaled ? sharing : Sharing::kNone;
  leaf.key = keys[variant / 4 % (width % kCodesPerWord == 0 ? 2 : 4)];
  leaf.salt = variant;
  if (variant % 7 == 1) leaf.cuts[0] = {width, 3 * width};
  leaf.width = leaf.scaled || leaf.cuts[0].run > 0 ? width : leaf.size;
  for (int slot = 0; slot < slots && leaf.scaled; ++slot) {
    const Dtype integers[] = {Dtype::kInt8, Dtype::kUint8, Dtype::kInt4, Dtype::kUint4};
    const bool is_unsigned = slot == slots - 1 || variant % 8 == 3;
    const Dtype codes =
        variant % 4 == 2 ? Dtype::kFloat16 : integers[variant / 8 % 2 * 2 + is_unsigned];
    const int64_t rows = leaf.size / width;
    leaf.state[slot] = in_place(is_packed(codes) ? rows * words_in_row(leaf) : leaf.size, codes);
    leaf.scales[slot] = in_place(
        rows * blocks_in_row(leaf) * (leaf.sharing == Sharing::kNone ? 1 : 2), Dtype::kFloat32);
  }
  if (variant % 5 < 2 || leaf.param.dtype == Dtype::kFloat32) return;
  leaf.remainder = in_place(leaf.size, leaf.param.dtype == Dtype::kFloat16 ? Dtype::kFloat32
                                       : variant % 2 == 0                  ? Dtype::kInt16
                                                                           : Dtype::kUint16);
}

inline std::vector<Leaf> precise_leaves(Arrays& arrays, int slots) {
  const float* scalars = arrays.scalars(
      {0.7F, 0.01F, 0.1F, 0.9F, 0.3F, 0.99F, 0.01F, 1e-8F, 1e-9F, 1.5F, 0.2F, 9.0F, 1.0F});
  std::vector<Leaf> leaves;
  for (int variant = 0; variant < 300; ++variant) {
    const int64_t width = kSizes[variant % 13];
    const auto stream = [&](Dtype dtype) {
      void* data = arrays.random(3 * width, dtype, true, true);
      return Stream{data, data, dtype};
    };
    Leaf leaf{};
    leaf.size = 3 * width;
    leaf.scalars = scalars;
    leaf.gradient = stream(kDtypes[variant % 7 % 3]);
    leaf.param = stream(kDtypes[variant / 60 % 3]);
    if (variant % 7 == 0) leaf.update = stream(Dtype::kFloat32);
    for (int slot = 0; slot < slots; ++slot) leaf.state[slot] = stream(kDtypes[variant % 11 % 3]);
    if (variant % 17 == 0) leaf.skip = &kTrue;
    make_precise(leaf, arrays, slots, width, variant,
                 variant < 180 ? Sharing::kNone : static_cast<Sharing>(1 + variant / 16 % 2));
    leaves.push_back(leaf);
  }
  return leaves;
}

// Leaves in each format that has a loop of its own, with and without elements left over.
inline std::vector<Leaf> usual_leaves(Arrays& arrays, int slots) {
  static const uint32_t key[] = {12345, 678};
  const float* scalars = arrays.scalars(
      {0.7F, 0.01F, 0.1F, 0.9F, 0.3F, 0.99F, 0.01F, 1e-8F, 1e-9F, 1.5F, 0.2F, 9.0F, 0.0F});
  enum Format { kFloat32, kBfloat16, kMaster, kStochastic, kFloat16State, kEightBit, kFourBit };
  std::vector<Leaf> leaves;
  for (const Format format :
       {kFloat32, kBfloat16, kMaster, kStochastic, kFloat16State, kEightBit, kFourBit}) {
    for (const int64_t tiles : {2, 19}) {
      Leaf leaf{};
      leaf.scaled = format > kStochastic && slots > 0;
      leaf.size = leaf.width = tiles * kTileWidth + (leaf.scaled ? 0 : tiles % 2 * 5);
      const auto stream = [&](Dtype dtype, int64_t size) {
        void* data = arrays.random(size, dtype, true, format > kBfloat16);
        return Stream{data, data, dtype};
      };
      const Dtype dtype = format == kFloat32 ? Dtype::kFloat32 : Dtype::kBfloat16;
      leaf.scalars = scalars;
      leaf.gradient = stream(dtype, leaf.size);
      leaf.param = stream(dtype, leaf.size);
      leaf.precise = format > kBfloat16;
      leaf.key = format > kMaster ? key : nullptr;
      leaf.rounding = format > kMaster ? Rounding::kStochastic : Rounding::kNearest;
      if (format == kMaster) leaf.remainder = stream(Dtype::kInt16, leaf.size);
      for (int slot = 0; slot < slots; ++slot) {
        const Dtype integers[] = {Dtype::kInt8, Dtype::kUint8, Dtype::kInt4, Dtype::kUint4};
        const Dtype codes =
            format < kEightBit ? Dtype::kFloat16 : integers[(format == kFourBit) * 2 + (slot > 0)];
        leaf.state[slot] = stream(leaf.scaled         ? codes
                                  : format == kMaster ? Dtype::kFloat32
                                                      : dtype,
                                  format == kFourBit ? leaf.size / kCodesPerWord : leaf.size);
        if (leaf.scaled) leaf.scales[slot] = stream(Dtype::kFloat32, tiles);
      }
      leaves.push_back(leaf);
    }
  }
  return leaves;
}

// Leaves of every size and mix of dtypes, in place and not, with each set of optional streams.
inline std::vector<Leaf> dense_leaves(Arrays& arrays, int slots) {
  const float* rows[] = {
      arrays.scalars(
          {0.7F, 0.01F, 0.1F, 0.9F, 0.3F, 0.99F, 0.01F, 1e-8F, 1e-9F, 1.5F, 0.2F, 9.0F, 1.0F}),
      arrays.scalars(
          {1.0F, 0.5F, 0.0F, 0.0F, 0.5F, 0.9F, 0.1F, 1e-3F, 0.0F, 1.0F, 0.0F, 1.0F, 0.0F}),
  };
  std::vector<Leaf> leaves;
  for (int mix = 0; mix < 27; ++mix) {
    for (const int64_t size : kSizes) {
      const size_t variant = leaves.size();
      const auto stream = [&](Dtype dtype, bool positive) {
        void* in = arrays.random(size, dtype, positive);
        return Stream{in, variant % 3 == 0 ? arrays.random(size, dtype) : in, dtype};
      };
      Leaf leaf{};
      leaf.size = size;
      leaf.scalars = rows[variant / 5 % 2];
      const Dtype dtype = kDtypes[mix % 3];
      leaf.gradient = {arrays.random(size, dtype), nullptr, dtype};
      if (variant % 5 != 0) leaf.param = stream(kDtypes[mix / 3 % 3], false);
      if (variant % 17 == 0) leaf.skip = &kTrue;
      if (variant % 5 == 1) leaf.param.out = nullptr;
      if (variant % 5 < 3) leaf.update = {nullptr, arrays.random(size, dtype), dtype};
      for (int slot = 0; slot < slots; ++slot) leaf.state[slot] = stream(kDtypes[mix / 9], true);
      leaves.push_back(leaf);
    }
  }
  return leaves;
}

// A valid tape, whose results are an update and the slots.
inline Tape any_tape(std::mt19937& generator, int slots, int numbers) {
  Tape tape{slots, numbers, 0, 1 + slots, ~0U, {}, {}};
  const auto number = [&] { return static_cast<uint8_t>(kFirstNumber + generator() % numbers); };
  const auto factor = [&] { return generator() % 2 == 0 ? kOne : number(); };
  const auto value = [&] {
    const auto kind = generator() % 4;
    if (kind == 0) return number();
    return static_cast<uint8_t>(kind == 1 || tape.length == 0
                                    ? generator() % (kFirstSlot + slots)
                                    : kFirstResult + generator() % tape.length);
  };
  for (auto left = generator() % (kMaxInstructions + 1); left > 0; --left, ++tape.length) {
    tape.instructions[tape.length] = {
        static_cast<Operation>(generator() % 13), value(), factor(), value(), factor(), value()};
  }
  for (int i = 0; i < tape.result_count; ++i) tape.results[i] = value();
  return tape;
}

// The same as the text of cpp/ffi/tapes.h.
inline std::string random_tape(std::mt19937& generator, int slots, int numbers) {
  const Tape tape = any_tape(generator, slots, numbers);
  std::string text = std::to_string(slots);
  const auto append = [&](std::initializer_list<int> owns) {
    for (const int own : owns) text += "," + std::to_string(own);
  };
  append({numbers, tape.result_count});
  for (int i = 0; i < tape.result_count; ++i) append({tape.results[i]});
  for (int i = 0; i < tape.length; ++i) {
    const Instruction& own = tape.instructions[i];
    append({static_cast<int>(own.operation), own.x, own.a, own.y, own.b, own.condition});
  }
  return text;
}

// More leaves than one CUDA launch takes.
inline std::vector<Values> norm_leaves(Arrays& arrays) {
  std::vector<Values> leaves;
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

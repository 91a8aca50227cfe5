// Steps whole tiles of a leaf in one of the usual precise formats (core/formats.h).
//
// The results have the same bits as those of PreciseTile (core/storage.h), which serves any format.
// But the speed of these formats is limited by arithmetic and not by memory. So here the format is
// known while compiling, and the instructions that only an infinity, a NaN or a huge value needs
// are behind a branch.
#pragma once

#include "core/formats.h"
#include "core/precision.h"
#include "cpu/kernels/lane_order.h"

namespace jk {
inline namespace JK_TARGET {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): see cpu_team.h.

// Updates the largest magnitude of each lane, as bits. Floats that are not negative compare as
// their bits do, and a NaN's bits are the largest of all.
JK_INLINE Bits largest_size(Bits sizes, Pair values) {
  const auto larger = [](Bits a, Bits b) { return a > b ? a : b; };
  return larger(sizes, larger(bits_of(magnitude(values.first)), bits_of(magnitude(values.second))));
}

template <class Rule, class Format>
class FixedLoop {
  static constexpr int kSlots = Rule::kSlots;
  static constexpr int kRoom = kSlots > 0 ? kSlots : 1;  // An array cannot be empty.
  static constexpr int kPairs = kTileWidth / kPair;
  static constexpr Dtype kState = Format::kState;
  static constexpr bool kMaster = !Format::kNoisy;
  static constexpr int kStateBits = kState == Dtype::kFloat32 ? 32
                                    : kState == Dtype::kInt8  ? 8
                                    : kState == Dtype::kInt4  ? 4
                                                              : 16;
  using Order = std::conditional_t<kState == Dtype::kFloat32 || kState == Dtype::kFloat16, InHalves,
                                   EvenAndOdd>;
  using SignedCode = std::conditional_t<kStateBits == 8, Int8Code, Int4Code>;
  using UnsignedCode = std::conditional_t<kStateBits == 8, Uint8Code, Uint4Code>;

 public:
  JK_INLINE explicit FixedLoop(const Leaf& leaf)
      : rule_(load_scalars<Rule>(leaf.scalars + 1)),
        factor_(load_scalars<float>(leaf.scalars)),
        key_(kMaster ? 0 : mix(leaf.key[0] ^ leaf.salt)),
        first_(kMaster ? 0 : leaf.key[1] + leaf.first),
        gradient_(leaf.gradient.in),
        param_(leaf.param),
        remainder_(leaf.remainder) {
    for (int slot = 0; slot < kSlots; ++slot) {
      state_[slot] = leaf.state[slot];
      scales_[slot] = leaf.scales[slot];
    }
  }

  JK_INLINE void step_tile(int64_t start) const {
    // Codes can be written only when the scales of the whole tile are known, so these arrays hold
    // the new values until then.
    // NOLINTBEGIN(misc-const-correctness): only a format with scales writes to these two.
    Pair state[kRoom][kPairs];
    Bits sizes[kRoom] = {};
    // NOLINTEND(misc-const-correctness)
    BitsPair hashes[kPairs];
    Pair exact[kPairs];
    float scales[kRoom] = {};
    for (int slot = 0; Format::kScaled && slot < kSlots; ++slot)
      scales[slot] = *source<float>(scales_[slot], start / kTileWidth);

#pragma GCC unroll 1
    for (int k = 0; k < kPairs; ++k) {
      const int64_t index = start + k * kPair;
      prefetch(index + int64_t{4} * kTileWidth);
      const Pair g = read_bfloat16(gradient_, index);
      const Pair p = read_param(index);
      Floats first[kRoom];
      Floats second[kRoom];
      JK_UNROLL_SLOTS
      for (int slot = 0; slot < kSlots; ++slot) {
        const Pair old = read_slot(slot, index, scales[slot]);
        first[slot] = old.first, second[slot] = old.second;
      }
      exact[k] = {p.first + rule_.step(g.first * factor_, p.first, first),
                  p.second + rule_.step(g.second * factor_, p.second, second)};
      // A CPU computes these while it waits for the rule's division.
      const uint32_t place = first_ + static_cast<uint32_t>(index);
      hashes[k] = {element_hash(key_, place, Order::places(0)),
                   element_hash(key_, place, Order::places(1))};
      JK_UNROLL_SLOTS
      for (int slot = 0; slot < kSlots; ++slot) {
        const Pair x{first[slot], second[slot]};
        if constexpr (Format::kScaled) {
          // Member by member, since GCC would copy a whole Pair through its integer registers.
          state[slot][k].first = x.first, state[slot][k].second = x.second;
          sizes[slot] = largest_size(sizes[slot], x);
        } else if constexpr (kMaster) {
          AllFloat32::write(state_[slot], index, x);
        } else {
          write_bfloat16(state_[slot].out, index, x, noise(hashes[k], 1 + slot));
        }
      }
    }

    float inverses[kRoom];
    if constexpr (Format::kScaled) write_scales(start, state, sizes, inverses);
#pragma GCC unroll 1
    for (int k = 0; k < kPairs; ++k) write_param(start + k * kPair, exact[k], hashes[k]);
    if constexpr (Format::kScaled) {
#pragma GCC unroll 1
      for (int k = 0; k < kPairs; ++k) {
        JK_UNROLL_SLOTS
        for (int slot = 0; slot < kSlots; ++slot) {
          write_codes(slot, start + k * kPair, state[slot][k], inverses[slot],
                      noise(hashes[k], 1 + slot));
        }
      }
    }
  }

 private:
  JK_INLINE void prefetch(int64_t index) const {
    const auto ask = [&](const void* array, int64_t bits) __attribute__((always_inline)) {
      for (int64_t byte = 0; byte < kPair * bits / 8; byte += kCacheLine)
        prefetch_line<Cache::kL1>(reinterpret_cast<intptr_t>(array) + (index >> 3) * bits + byte);
    };
    ask(gradient_, 16), ask(param_.in, 16);
    if (kMaster) ask(remainder_.in, 16);
    for (int slot = 0; slot < kSlots; ++slot) ask(state_[slot].in, kStateBits);
  }

  static JK_INLINE BitsPair noise(BitsPair hashes, int stream) {
    return {noise_of(hashes.first, stream), noise_of(hashes.second, stream)};
  }

  static JK_INLINE Pair read_bfloat16(const void* array, int64_t index) {
    const BitsPair bits = Order::template read<16>(array, index);
    return {bit_cast<Floats>(bits.first << 16), bit_cast<Floats>(bits.second << 16)};
  }

  static JK_INLINE void write_bfloat16(void* array, int64_t index, Pair x, BitsPair noise) {
    const auto write = [&](Floats first, Floats second) __attribute__((always_inline)) {
      Order::template write<16>(array, index, {bits_of(first) >> 16, bits_of(second) >> 16});
    };
    if (__builtin_expect(none_above(largest_size(Bits{}, x), bits_of(kLargestBfloat16)), true)) {
      write(on_bfloat16_grid(x.first, noise.first), on_bfloat16_grid(x.second, noise.second));
    } else {
      write(to_bfloat16_grid(x.first, noise.first), to_bfloat16_grid(x.second, noise.second));
    }
  }

  [[nodiscard]] JK_INLINE Pair read_param(int64_t index) const {
    const Pair p = read_bfloat16(param_.in, index);
    if (!kMaster) return p;
    const BitsPair rest = Order::template read<16>(remainder_.in, index);
    return {join_bfloat16_master(p.first, rest.first, Dtype::kInt16),
            join_bfloat16_master(p.second, rest.second, Dtype::kInt16)};
  }

  JK_INLINE void write_param(int64_t index, Pair exact, BitsPair hashes) const {
    if constexpr (kMaster) {
      const Bits half = splat<Bits>(kHalfNoise);
      write_bfloat16(param_.out, index, exact, {half, half});
      Order::template write<16>(remainder_.out, index,
                                {bits_of(exact.first) & 0xFFFFU, bits_of(exact.second) & 0xFFFFU});
    } else {
      write_bfloat16(param_.out, index, exact, noise(hashes, 0));
    }
  }

  [[nodiscard]] JK_INLINE Pair read_slot(int slot, int64_t index, float scale) const {
    const Stream& stream = state_[slot];
    if constexpr (kState == Dtype::kFloat32) {
      return AllFloat32::read(stream, index);
    } else if constexpr (kState == Dtype::kBfloat16) {
      return read_bfloat16(stream.in, index);
    } else if constexpr (kState == Dtype::kFloat16) {
      const auto* from = source<uint16_t>(stream, index);
      return {Float16Code::decode(widen_float16(load<Halves>(from)), scale),
              Float16Code::decode(widen_float16(load<Halves>(from + kLanes)), scale)};
    } else {
      const auto decoded = [&](Bits code) __attribute__((always_inline)) {
        return slot == 0 ? SignedCode::template decode<Floats>(code, scale)
                         : UnsignedCode::template decode<Floats>(code, scale);
      };
      const BitsPair codes = Order::template read<kStateBits>(stream.in, index);
      return {decoded(codes.first), decoded(codes.second)};
    }
  }

  JK_INLINE void write_scales(int64_t start, Pair (&state)[kRoom][kPairs], const Bits* sizes,
                              float* inverses) const {
    uint32_t largest[kRoom];
    bool fits = true;
    JK_UNROLL_SLOTS
    for (int slot = 0; slot < kSlots; ++slot) {
      largest[slot] = FullTeam::largest(sizes[slot]);
      fits &= largest[slot] <= bits_of(kLargestScale);
    }
    if (__builtin_expect(!fits, false)) bring_within_range(state, largest);
    JK_UNROLL_SLOTS
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto scale = bit_cast<float>(largest[slot]);
      *destination<float>(scales_[slot], start / kTileWidth) = scale;
      inverses[slot] = 1.0F / (scale > 0.0F ? scale : 1.0F);
    }
  }

  // The rare path for a block with an infinity, a NaN or a huge value. An element that is not
  // finite in one slot is reset to zero in all. A magnitude above kLargestScale is lowered to it,
  // which does not change its code. `largest` is then computed again.
  [[gnu::noinline]] static void bring_within_range(Pair (&state)[kRoom][kPairs],
                                                   uint32_t* largest) {
    const auto capped = [](Floats x) {
      return magnitude(x) > kLargestScale ? with_sign_of(x, splat<Floats>(kLargestScale)) : x;
    };
    Bits sizes[kRoom] = {};
    for (int k = 0; k < kPairs; ++k) {
      auto first_is_finite = is_finite(state[0][k].first);
      auto second_is_finite = is_finite(state[0][k].second);
      for (int slot = 1; slot < kSlots; ++slot) {
        first_is_finite &= is_finite(state[slot][k].first);
        second_is_finite &= is_finite(state[slot][k].second);
      }
      for (int slot = 0; slot < kSlots; ++slot) {
        Pair& x = state[slot][k];
        x = {first_is_finite ? capped(x.first) : Floats{},
             second_is_finite ? capped(x.second) : Floats{}};
        sizes[slot] = largest_size(sizes[slot], x);
      }
    }
    for (int slot = 0; slot < kSlots; ++slot) largest[slot] = FullTeam::largest(sizes[slot]);
  }

  // Unlike PreciseTile, this need not clamp a share to 1. No magnitude exceeds the scale, and a
  // number times its rounded inverse never exceeds 1.
  JK_INLINE void write_codes(int slot, int64_t index, Pair x, float inverse, BitsPair noise) const {
    const auto encoded = [&](auto code) __attribute__((always_inline)) {
      using Code = decltype(code);
      const auto first = Code::encode(x.first, magnitude(x.first) * inverse, noise.first);
      const auto second = Code::encode(x.second, magnitude(x.second) * inverse, noise.second);
      return std::conditional_t<kState == Dtype::kFloat16, Pair, BitsPair>{first, second};
    };
    if constexpr (kState == Dtype::kFloat16) {
      const Pair codes = encoded(Float16Code{});
      auto* to = destination<uint16_t>(state_[slot], index);
      store(to, narrow_float16(codes.first));
      store(to + kLanes, narrow_float16(codes.second));
    } else {
      Order::template write<kStateBits>(
          state_[slot].out, index, slot == 0 ? encoded(SignedCode{}) : encoded(UnsignedCode{}));
    }
  }

  // These are copies of the leaf's fields. As far as the compiler knows, a store through one of the
  // leaf's pointers could change the leaf, so it would read the originals again after each store.
  Rule rule_;
  float factor_;
  uint32_t key_, first_;
  const void* gradient_;
  Stream param_, remainder_;
  Stream state_[kRoom] = {};
  Stream scales_[kRoom] = {};
};

// Steps the whole tiles that start in the range, and returns the index after them. If the leaf does
// not have the format, it does nothing and returns `begin`.
template <class Rule, class Format>
[[gnu::noinline]] int64_t step_fixed(const Leaf& leaf, int64_t begin, int64_t end) {
  if (!Format::fits(leaf, Rule::kSlots)) return begin;
  const FixedLoop<Rule, Format> loop(leaf);
  const int64_t size = leaf.size;
  int64_t index = (begin + kTileWidth - 1) / kTileWidth * kTileWidth;
  for (; index < end && index + kTileWidth <= size; index += kTileWidth) {
    JK_ASSUME(index >= 0);
    loop.step_tile(index);
  }
  return index;
}

}  // namespace
}  // namespace JK_TARGET
}  // namespace jk

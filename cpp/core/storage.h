// Steps a tile of a leaf, however its parameter and state are stored, for any team (see tile.h).
// The twin is jaxopt_kernels/reference/storage.py.
#pragma once

#include "core/precision.h"
#include "core/rules.h"
#include "core/tile.h"

namespace jk {
inline namespace JK_TARGET {

// A tile of a leaf that is rounded to nearest, with no master and no scales.
template <class Team>
class PlainTile {
 public:
  JK_INLINE PlainTile(const Leaf& leaf, int64_t index, int count)
      : leaf_(leaf), index_(index), count_(count) {}

  [[nodiscard]] JK_INLINE bool only_finds_scales() const { return false; }
  JK_INLINE void move_scales(int64_t /*rows*/) const {}
  JK_INLINE void draw_noise(int /*k*/) const {}
  JK_INLINE void write_scale(int /*slot*/, const Tile<Team>& /*x*/) const {}
  template <int kSlots>
  JK_INLINE void keep_finite(typename Team::V* /*slots*/) const {}
  JK_INLINE void read_param(Tile<Team>& p) const {
    read_tile<Team>(p, leaf_.param, index_, count_);
  }
  JK_INLINE void read_slot(int slot, Tile<Team>& x) const {
    read_tile<Team>(x, leaf_.state[slot], index_, count_);
  }
  JK_INLINE void write_slot(int slot, Tile<Team>& x) const {
    write_tile<Team>(x, leaf_.state[slot], index_, count_);
  }

  // Adds `update` to `p`, and writes whichever of the two the leaf asks for.
  JK_INLINE void apply(Tile<Team>& p, Tile<Team>& update) const {
    JK_UNROLL
    for (int k = 0; k < Team::vectors(count_); ++k) p[k] += update[k];
    write_tile<Team>(p, leaf_.param, index_, count_);
    write_tile<Team>(update, leaf_.update, index_, count_);
  }

 private:
  const Leaf& leaf_;
  int64_t index_;
  int count_;
};

// The same for a precise leaf (see Leaf). If it has scales, the tile must be one block.
template <class Team>
class PreciseTile {
  using V = typename Team::V;
  using Bits = BitsOf<V>;

 public:
  JK_INLINE PreciseTile(const Leaf& leaf, int64_t index, int count)
      : leaf_(leaf), plain_(leaf, index, count), index_(index), count_(count) {
    if (leaf.sharing != Sharing::kNone) {
      block_ = index / leaf.width * 2 * blocks_in_row(leaf) +
               (index % leaf.width + shift_of(leaf)) / kTileWidth;
    } else if (leaf.scaled) {
      block_ = groups_before<kTileWidth>(index, leaf.width);
    }
    if (leaf.key == nullptr) return;
    key_ = mix(leaf.key[0] ^ leaf.salt);
    first_ = leaf.key[1] + leaf.first + static_cast<uint32_t>(index);
    for (int i = 0; i < kMaxCuts && leaf.cuts[i].run > 0; ++i) {
      first_ +=
          static_cast<uint32_t>(index / leaf.cuts[i].run) * static_cast<uint32_t>(leaf.cuts[i].gap);
    }
  }

  [[nodiscard]] JK_INLINE bool only_finds_scales() const {
    return leaf_.sharing == Sharing::kFindsScales;
  }

  // In a table that shares blocks, a row's scales are kept at the row's place (see WholeRows),
  // which need not be the row's number. `rows` is the place minus that number.
  JK_INLINE void move_scales(int64_t rows) {
    if (leaf_.sharing != Sharing::kNone) block_ += rows * 2 * blocks_in_row(leaf_);
  }

  // Computes the hash from which value k gets its noise. It must be called for each value before
  // anything is written. Between the steps of the rule it is nearly free, because a CPU computes it
  // while it waits for the rule's division.
  JK_INLINE void draw_noise(int k) {
    if (leaf_.key != nullptr) hashes_[k] = element_hash(key_, first_, Team::places(k));
  }

  // An infinity or a NaN would ruin its block's scale, and with that the block's other elements. So
  // an element that is not finite in one slot is reset to zero. It is reset in all its slots, which
  // keeps them consistent with each other.
  template <int kSlots>
  JK_INLINE void keep_finite(V* slots) const {
    if (kSlots == 0 || !leaf_.scaled) return;
    auto finite = is_finite(slots[0]);
    for (int slot = 1; slot < kSlots; ++slot) finite &= is_finite(slots[slot]);
    for (int slot = 0; slot < kSlots; ++slot) slots[slot] = finite ? slots[slot] : V{};
  }

  JK_INLINE void read_param(Tile<Team>& p) {
    plain_.read_param(old_);
    const Stream& remainder = leaf_.remainder;
    if (remainder.in == nullptr) {
      each([&](int k) { p[k] = old_[k]; });
    } else if (remainder.dtype == Dtype::kFloat32) {
      Team::read(remainder.in, Dtype::kFloat32, index_, count_,
                 [&](int k, V x) { p[k] = join_float16_master(old_[k], x); });
    } else {
      Team::template read_bits<uint16_t>(remainder.in, index_, count_, [&](int k, Bits x) {
        p[k] = join_bfloat16_master(old_[k], x, remainder.dtype);
      });
    }
  }

  JK_INLINE void read_slot(int slot, Tile<Team>& x) const {
    if (!leaf_.scaled) {
      plain_.read_slot(slot, x);
      return;
    }
    const Stream& codes = leaf_.state[slot];
    const float scale = static_cast<const float*>(leaf_.scales[slot].in)[block_];
    if (codes.dtype == Dtype::kFloat16) {
      Team::read(codes.in, Dtype::kFloat16, index_, count_,
                 [&](int k, V code) { x[k] = Float16Code::decode(code, scale); });
      return;
    }
    const auto decoder = [&](auto kind) {
      return [&](int k, Bits code) { x[k] = decltype(kind)::template decode<V>(code, scale); };
    };
    if (codes.dtype == Dtype::kInt8) {
      Team::template read_bits<uint8_t>(codes.in, index_, count_, decoder(Int8Code{}));
    } else if (codes.dtype == Dtype::kUint8) {
      Team::template read_bits<uint8_t>(codes.in, index_, count_, decoder(Uint8Code{}));
    } else {
      Team::read_packed(static_cast<const uint32_t*>(codes.in) + first_word(), count_,
                        [&](int k, Bits code) {
                          // A row's last word may have unused codes, which must read as zero.
                          if (count_ < kTileWidth)
                            code = Team::places(k) < static_cast<uint32_t>(count_) ? code : Bits{};
                          codes.dtype == Dtype::kInt4 ? decoder(Int4Code{})(k, code)
                                                      : decoder(Uint4Code{})(k, code);
                        });
    }
  }

  // Finds and writes the new scale of a slot's block. It must be called before `write_slot`. It is
  // a separate function because it ends in a slow reduction and division: if the caller does it for
  // all slots first, their waits overlap.
  JK_INLINE void write_scale(int slot, const Tile<Team>& x) {
    if (!leaf_.scaled) return;
    // Floats that are not negative compare as their bits do, so the maximum is taken on integers.
    // Lanes past the tile's end hold zeros.
    Bits sizes{};
    each([&](int k) {
      const Bits size = bits_of(magnitude(x[k]));
      sizes = size > sizes ? size : sizes;
    });
    auto largest = bit_cast<float>(Team::largest(sizes));
    int64_t place = block_;
    if (leaf_.sharing != Sharing::kNone) {
      place += blocks_in_row(leaf_);
      const float others = static_cast<const float*>(leaf_.scales[slot].in)[place];
      largest = others > largest ? others : largest;
      Team::sync();
    }
    const float scale = largest > kLargestScale ? kLargestScale : largest;
    inverses_[slot] = 1.0F / (scale > 0.0F ? scale : 1.0F);
    if (Team::leads()) static_cast<float*>(leaf_.scales[slot].out)[place] = scale;
  }

  JK_INLINE void write_slot(int slot, Tile<Team>& x) const {
    if (leaf_.scaled) {
      write_codes(slot, x);
      return;
    }
    if (leaf_.state[slot].dtype == Dtype::kFloat32 || leaf_.rounding == Rounding::kNearest) {
      plain_.write_slot(slot, x);
    } else {
      write_rounded(leaf_.state[slot], 1 + slot, leaf_.rounding, x, [&](int k) { return x[k]; });
    }
  }

  JK_INLINE void apply(Tile<Team>& p, Tile<Team>& update) const {
    const Dtype dtype = leaf_.param.dtype;
    const Stream& remainder = leaf_.remainder;
    if (dtype == Dtype::kFloat32 ||
        (remainder.in == nullptr && leaf_.rounding == Rounding::kNearest)) {
      plain_.apply(p, update);
      return;
    }
    Tile<Team>& exact = update;
    const bool to_nearest = remainder.in != nullptr && leaf_.rounding != Rounding::kTruncate;
    write_rounded(leaf_.param, 0, to_nearest ? Rounding::kNearest : leaf_.rounding, p,
                  [&](int k) { return exact[k] = p[k] + update[k]; });
    if (remainder.in != nullptr && remainder.dtype == Dtype::kFloat32) {
      Team::write(remainder.out, Dtype::kFloat32, index_, count_,
                  [&](int k) { return magnitude(p[k]) <= 65504.0F ? exact[k] - p[k] : V{}; });
    } else if (remainder.in != nullptr) {
      Team::template write_bits<uint16_t>(remainder.out, index_, count_,
                                          [&](int k) { return bits_of(exact[k]) & 0xFFFFU; });
    }
    if (leaf_.update.out == nullptr) return;
    each([&](int k) { update[k] = p[k] == old_[k] ? V{} : p[k] - old_[k]; });
    write_tile<Team>(update, leaf_.update, index_, count_);
  }

 private:
  template <class Body>
  JK_INLINE void each(Body body) const {
    JK_UNROLL
    for (int k = 0; k < Team::vectors(count_); ++k) body(k);
  }

  // Rounds each value(k) into `rounded`, and stores it if the stream is written. Here "nearest"
  // takes ties away from zero, so that a master's remainder fits 16 bits.
  template <class Value>
  JK_INLINE void write_rounded(const Stream& to, int stream, Rounding rounding, Tile<Team>& rounded,
                               Value value) const {
    const Bits fixed = splat<Bits>(rounding == Rounding::kNearest ? kHalfNoise : 0U);
    const auto noise = [&](int k) {
      return rounding == Rounding::kStochastic ? noise_of(hashes_[k], stream) : fixed;
    };
    if (to.dtype == Dtype::kFloat16) {
      each([&](int k) { rounded[k] = to_float16_grid(value(k), noise(k)); });
      write_tile<Team>(rounded, to, index_, count_);
      return;
    }
    each([&](int k) { rounded[k] = to_bfloat16_grid(value(k), noise(k)); });
    if (to.out != nullptr)
      Team::template write_bits<uint16_t>(to.out, index_, count_,
                                          [&](int k) { return bits_of(rounded[k]) >> 16; });
  }

  JK_INLINE void write_codes(int slot, const Tile<Team>& x) const {
    const float inverse = inverses_[slot];
    const Stream& codes = leaf_.state[slot];
    const auto encoder = [&](auto code) {
      return [&](int k) {
        return decltype(code)::encode(x[k], at_most_one(magnitude(x[k]) * inverse),
                                      noise_of(hashes_[k], 1 + slot));
      };
    };
    if (codes.dtype == Dtype::kFloat16) {
      Team::write(codes.out, Dtype::kFloat16, index_, count_, encoder(Float16Code{}));
    } else if (codes.dtype == Dtype::kInt8) {
      Team::template write_bits<uint8_t>(codes.out, index_, count_, encoder(Int8Code{}));
    } else if (codes.dtype == Dtype::kUint8) {
      Team::template write_bits<uint8_t>(codes.out, index_, count_, encoder(Uint8Code{}));
    } else {
      Team::write_packed(static_cast<uint32_t*>(codes.out) + first_word(), count_, [&](int k) {
        return codes.dtype == Dtype::kInt4 ? encoder(Int4Code{})(k) : encoder(Uint4Code{})(k);
      });
    }
  }

  [[nodiscard]] JK_INLINE int64_t first_word() const {
    if (leaf_.width % kCodesPerWord == 0) return index_ / kCodesPerWord;  // Spares a division.
    return index_ / leaf_.width * words_in_row(leaf_) +
           (index_ % leaf_.width + kCodesPerWord - 1) / kCodesPerWord;
  }

  const Leaf& leaf_;
  PlainTile<Team> plain_;
  int64_t index_;
  int count_;
  int64_t block_ = 0;
  uint32_t key_ = 0;
  uint32_t first_ = 0;
  float inverses_[kMaxSlots];  // Of the new scales.
  Bits hashes_[Team::kVectors];
  Tile<Team> old_;
};

struct Nothing {
  JK_INLINE void operator()(int /*k*/) const {}
};

// `g` is the gradient times its factor, and is overwritten with the update. beside(k) is called
// after value k of the tile is stepped, which lets the caller spread its prefetches over the
// arithmetic.
template <class Team, template <class> class Stored, class Rule, class Beside = Nothing>
JK_INLINE void step_tile(const Rule& rule, const Leaf& leaf, int64_t index, int count,
                         Tile<Team>& g, Beside beside = {}, int64_t rows_to_scales = 0) {
  Stored<Team> stored(leaf, index, count);  // NOLINT(misc-const-correctness): PreciseTile changes.
  if (rows_to_scales != 0) stored.move_scales(rows_to_scales);
  Tile<Team> p;
  Tile<Team> state[kMaxSlots];
  stored.read_param(p);
  JK_UNROLL_SLOTS
  for (int slot = 0; slot < Rule::kSlots; ++slot) stored.read_slot(slot, state[slot]);
  // Every member of the team must have read the old scales before one of them writes the new ones.
  // On a GPU this barrier also keeps all the loads above in flight together.
  Team::sync();
  JK_UNROLL
  for (int k = 0; k < Team::vectors(count); ++k) {
    typename Team::V slots[kMaxSlots];
    for (int slot = 0; slot < Rule::kSlots; ++slot) slots[slot] = state[slot][k];
    g[k] = rule.step(g[k], p[k], slots);
    stored.template keep_finite<Rule::kSlots>(slots);
    for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot][k] = slots[slot];
    stored.draw_noise(k);
    beside(k);
  }
  JK_UNROLL_SLOTS
  for (int slot = 0; slot < Rule::kSlots; ++slot) stored.write_scale(slot, state[slot]);
  if (stored.only_finds_scales()) return;
  JK_UNROLL_SLOTS
  for (int slot = 0; slot < Rule::kSlots; ++slot) stored.write_slot(slot, state[slot]);
  stored.apply(p, g);
}

template <class Team, template <class> class Stored, class Rule, class Beside = Nothing>
JK_INLINE void step_dense_tile(const Rule& rule, float factor, const Leaf& leaf, int64_t index,
                               int count, Beside beside = {}) {
  Tile<Team> g;
  Team::read(leaf.gradient.in, leaf.gradient.dtype, index, count,
             [&](int k, auto x) { g[k] = x * factor; });
  step_tile<Team, Stored>(rule, leaf, index, count, g, beside);
}

}  // namespace JK_TARGET
}  // namespace jk

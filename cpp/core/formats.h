// The usual ways to store a leaf. A back end gives each a loop in which nothing is left to look up.
#pragma once

#include <type_traits>

#include "core/rules.h"
#include "core/tile.h"

namespace jk {
inline namespace JK_TARGET {

// The gradient has the parameter's dtype, the parameter is written, and the update is not.
// Integer state is a signed first moment, and then perhaps a second.
template <Dtype kParam, Dtype kStateDtype, Rounding kRounding = Rounding::kNearest,
          bool kMaster = false>
struct Format {
  static constexpr Dtype kState = kStateDtype;
  static constexpr bool kScaled = kState != Dtype::kFloat32 && kState != Dtype::kBfloat16;
  static constexpr bool kNoisy = kScaled || kRounding == Rounding::kStochastic;
  static constexpr bool kPrecise = kNoisy || kMaster;

  static JK_ANYWHERE constexpr Dtype state_dtype(int slot) {
    if (slot > 0 && kState == Dtype::kInt8) return Dtype::kUint8;
    return slot > 0 && kState == Dtype::kInt4 ? Dtype::kUint4 : kState;
  }

  static JK_ANYWHERE bool fits(const Leaf& leaf, int slots) {
    const auto is = [](const Stream& stream, Dtype dtype) {
      return stream.in != nullptr && stream.dtype == dtype;
    };
    bool all = is(leaf.gradient, kParam) && is(leaf.param, kParam) && leaf.param.out != nullptr &&
               leaf.update.out == nullptr && leaf.rounding == kRounding && leaf.scaled == kScaled &&
               (!kScaled || leaf.width % kTileWidth == 0) && leaf.cuts[0].run == 0 &&
               leaf.sharing == Sharing::kNone &&
               (kMaster ? is(leaf.remainder, Dtype::kInt16) : leaf.remainder.in == nullptr);
    for (int slot = 0; slot < slots; ++slot) all = all && is(leaf.state[slot], state_dtype(slot));
    return all;
  }

  // Changes nothing in a leaf that fits, but tells the compiler all that the format says of it.
  // The key is copied to `key`, which no store can change, so that it is read only once.
  template <int kSlots>
  static JK_INLINE void assume(Leaf& leaf, uint32_t (&key)[2]) {
    const auto present = [](Stream& stream, Dtype dtype) {
      JK_ASSUME(stream.in != nullptr);
      JK_ASSUME(stream.out != nullptr);
      stream.dtype = dtype;
    };
    leaf.gradient.dtype = kParam;
    present(leaf.param, kParam);
    leaf.update.out = nullptr;
    leaf.rounding = kRounding;
    leaf.scaled = kScaled;
    leaf.sharing = Sharing::kNone;
    leaf.width = kTileWidth;
    leaf.cuts[0].run = 0;
    if (kMaster) {
      present(leaf.remainder, Dtype::kInt16);
    } else {
      leaf.remainder.in = nullptr;
    }
    JK_UNROLL_SLOTS
    for (int slot = 0; slot < kSlots; ++slot) present(leaf.state[slot], state_dtype(slot));
    key[0] = kNoisy ? leaf.key[0] : 0;
    key[1] = kNoisy ? leaf.key[1] : 0;
    leaf.key = kNoisy ? key : nullptr;
  }
};

struct Float32 : Format<Dtype::kFloat32, Dtype::kFloat32> {};
struct Bfloat16 : Format<Dtype::kBfloat16, Dtype::kBfloat16> {};
struct Master : Format<Dtype::kBfloat16, Dtype::kFloat32, Rounding::kNearest, true> {};
struct Stochastic : Format<Dtype::kBfloat16, Dtype::kBfloat16, Rounding::kStochastic> {};
struct Float16State : Format<Dtype::kBfloat16, Dtype::kFloat16, Rounding::kStochastic> {};
struct EightBit : Format<Dtype::kBfloat16, Dtype::kInt8, Rounding::kStochastic> {};
struct FourBit : Format<Dtype::kBfloat16, Dtype::kInt4, Rounding::kStochastic> {};

// Every loop lengthens the build, so the rules that train large models have the most.
template <class Rule>
inline constexpr bool kTrainsLargeModels = std::is_same_v<Rule, Adam> || std::is_same_v<Rule, Lion>;

}  // namespace JK_TARGET
}  // namespace jk

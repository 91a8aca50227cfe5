// The usual combinations of dtypes and rounding in which a leaf is stored. A back end compiles a
// separate loop for each, which does not have to look them up at run time.
#pragma once

#include <type_traits>

#include "core/rules.h"
#include "core/tile.h"

namespace jk {
inline namespace JK_TARGET {

// In every format the gradient has the parameter's dtype, the new parameter is written, and the
// update is not. If the state is integer codes, slot 0 is a first moment and is signed, and slot 1,
// if there is one, is a second moment and is unsigned.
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

  // Overwrites the leaf's fields with the format's constants. A leaf that `fits` is stepped just as
  // before, but the compiler now knows those fields and can drop the branches on them. The noise's
  // key is copied to the caller's array `key`. No store to the leaf's arrays can change that copy,
  // so the key is read from memory only once.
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

// Each loop for a rule and a format lengthens the build. So only the rules that train large models
// get loops for most of the formats.
template <class Rule>
inline constexpr bool kTrainsLargeModels = std::is_same_v<Rule, Adam> || std::is_same_v<Rule, Lion>;

}  // namespace JK_TARGET
}  // namespace jk

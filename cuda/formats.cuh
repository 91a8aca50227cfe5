// The usual ways to store a leaf. Each gets a kernel in which nothing is left to look up.
#pragma once

#include "core/storage.h"
#include "half_warp_team.cuh"

namespace jk::cuda {

// The gradient has the parameter's dtype, the parameter is written, and the update is not.
// 8-bit state is a signed first moment, and then perhaps a second.
template <Dtype kParam, Dtype kState, Rounding kRounding = Rounding::kNearest, bool kMaster = false>
struct Format {
  static constexpr bool kScaled = kState == Dtype::kInt8;
  static constexpr bool kNoisy = kScaled || kRounding == Rounding::kStochastic;
  static constexpr bool kPrecise = kNoisy || kMaster;
  // Eight float32 neighbours would take two accesses, each of half a memory sector.
  using Team = HalfWarpTeam<true, kState == Dtype::kFloat32 ? 4 : kGroup>;

  static JK_HOST_DEVICE constexpr Dtype state_dtype(int slot) {
    return kScaled && slot > 0 ? Dtype::kUint8 : kState;
  }

  static bool fits(const Leaf& leaf, int slots) {
    const auto is = [](const Stream& stream, Dtype dtype) {
      return stream.in != nullptr && stream.dtype == dtype && is_aligned(stream);
    };
    bool all = is(leaf.gradient, kParam) && is(leaf.param, kParam) && leaf.param.out != nullptr &&
               leaf.update.out == nullptr && leaf.rounding == kRounding && leaf.scaled == kScaled &&
               (!kScaled || leaf.width % kTileWidth == 0) && leaf.cuts[0].run == 0 &&
               (kMaster ? is(leaf.remainder, Dtype::kInt16) : leaf.remainder.in == nullptr);
    for (int slot = 0; slot < slots; ++slot) all = all && is(leaf.state[slot], state_dtype(slot));
    return all;
  }

  // Changes nothing in a leaf that fits, but tells the compiler all that the format says of it.
  template <int kSlots>
  static JK_DEVICE void assume(Leaf& leaf) {
    const auto present = [](Stream& stream, Dtype dtype) {
      __builtin_assume(stream.in != nullptr);
      __builtin_assume(stream.out != nullptr);
      stream.dtype = dtype;
    };
    leaf.gradient.dtype = kParam;
    present(leaf.param, kParam);
    leaf.update.out = nullptr;
    leaf.rounding = kRounding;
    leaf.scaled = kScaled;
    leaf.width = kTileWidth;
    leaf.cuts[0].run = 0;
    if (kMaster) {
      present(leaf.remainder, Dtype::kInt16);
    } else {
      leaf.remainder.in = nullptr;
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) present(leaf.state[slot], state_dtype(slot));
  }
};

struct Float32 : Format<Dtype::kFloat32, Dtype::kFloat32> {};
struct Bfloat16 : Format<Dtype::kBfloat16, Dtype::kBfloat16> {};
struct Master : Format<Dtype::kBfloat16, Dtype::kFloat32, Rounding::kNearest, true> {};
struct Stochastic : Format<Dtype::kBfloat16, Dtype::kBfloat16, Rounding::kStochastic> {};
struct EightBit : Format<Dtype::kBfloat16, Dtype::kInt8, Rounding::kStochastic> {};

}  // namespace jk::cuda

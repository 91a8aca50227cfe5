// Ways to read and write a stream as float32, a pair of vectors at a time.
#pragma once

#include "core/leaf.h"
#include "core/rounding.h"
#include "core/tile.h"
#include "cpu/kernels/simd/target.h"

namespace jk {
inline namespace JK_TARGET {

struct Pair {
  Floats first, second;
};

inline constexpr int64_t kPair = int64_t{2} * kLanes;

inline constexpr int64_t kCacheLine = 64;

enum class Cache : uint8_t { kL2 = 2, kL1 = 3 };  // As the compiler numbers a prefetch's locality.

// It takes an integer, since the address may be past an array's end, which a prefetch ignores.
template <Cache kInto = Cache::kL2>
JK_INLINE void prefetch_line(intptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(kInto));
  // GCC takes a function that only prefetches to have no effect, and drops its calls.
  asm volatile("" ::);
}

template <class Element>
JK_INLINE const Element* source(const Stream& stream, int64_t index) {
  return static_cast<const Element*>(stream.in) + index;
}

template <class Element>
JK_INLINE Element* destination(const Stream& stream, int64_t index) {
  return static_cast<Element*>(stream.out) + index;
}

// Reads a struct of floats. Every NaN is replaced by one whose low 16 bits are zero, as
// `nearest_bfloat16_by_carry` needs.
template <class Scalars>
JK_INLINE Scalars load_scalars(const float* from) {
  float values[sizeof(Scalars) / 4];
  for (float& value : values) {
    value = is_number(*from) ? *from : __builtin_nanf("");
    ++from;
  }
  return load<Scalars>(values);
}

struct AllFloat32 {
  static JK_INLINE int64_t width(const Stream& /*stream*/) { return 4; }

  static JK_INLINE Pair read(const Stream& stream, int64_t index) {
    const auto* from = source<float>(stream, index);
    return {load<Floats>(from), load<Floats>(from + kLanes)};
  }

  static JK_INLINE void write(const Stream& stream, int64_t index, Pair values) {
    auto* to = destination<float>(stream, index);
    store(to, values.first);
    store(to + kLanes, values.second);
  }
};

// Puts the even elements in the first vector and the odd ones in the second, which needs no
// shuffle. That order is harmless only if every stream of the leaf is read and written in it.
struct AllBfloat16 {
  static JK_INLINE int64_t width(const Stream& /*stream*/) { return 2; }

  static JK_INLINE Pair read(const Stream& stream, int64_t index) {
    const auto both = load<Bits>(source<uint16_t>(stream, index));
    return {bit_cast<Floats>(both << 16), bit_cast<Floats>(both & kHighHalf)};
  }

  static JK_INLINE void write(const Stream& stream, int64_t index, Pair values) {
#ifdef JK_AVX512_BF16
    const Bits both = interleave_bfloat16(values.first, values.second);
#else
    // Rounding by carry needs each NaN to have a low half of zero. That holds here: a NaN is a
    // bfloat16 that was read, a scalar from `load_scalars`, or the CPU's default NaN.
    const Bits both = (nearest_bfloat16_by_carry(values.first) >> 16) |
                      (nearest_bfloat16_by_carry(values.second) & kHighHalf);
#endif
    store(destination<uint16_t>(stream, index), both);
  }
};

// Any mix of dtypes. The branches go the same way for a whole leaf, so they are predicted.
struct AnyDtype {
  static JK_INLINE int64_t width(const Stream& stream) { return byte_width(stream.dtype); }

  static JK_INLINE Pair read(const Stream& stream, int64_t index) {
    if (stream.dtype == Dtype::kFloat32) return AllFloat32::read(stream, index);
    const auto* from = source<uint16_t>(stream, index);
    const auto first = load<Halves>(from);
    const auto second = load<Halves>(from + kLanes);
    if (stream.dtype == Dtype::kFloat16) return {widen_float16(first), widen_float16(second)};
    return {bit_cast<Floats>(widen(first) << 16), bit_cast<Floats>(widen(second) << 16)};
  }

  static JK_INLINE void write(const Stream& stream, int64_t index, Pair values) {
    if (stream.dtype == Dtype::kFloat32) {
      AllFloat32::write(stream, index, values);
      return;
    }
    auto* to = destination<uint16_t>(stream, index);
    if (stream.dtype == Dtype::kFloat16) {
      store(to, narrow_float16(values.first));
      store(to + kLanes, narrow_float16(values.second));
    } else {
#ifdef JK_AVX512_BF16
      store(to, concatenate_bfloat16(values.first, values.second));
#else
      store(to, narrow(nearest_bfloat16(values.first) >> 16));
      store(to + kLanes, narrow(nearest_bfloat16(values.second) >> 16));
#endif
    }
  }
};

// Reads a pair, and prefetches the stream further on. A rule's arithmetic fills the CPU's window of
// instructions, which would otherwise hold too few loads to keep the memory busy.
//
// Float32 streams are limited by the memory alone. Prefetches into the first cache would use up its
// few places for pending lines, which costs a tenth on a Zen 4, so theirs go to the second. With
// twice the arithmetic for each byte, 16-bit streams gain more from finding their data in the
// first.
template <class Access>
JK_INLINE Pair read_ahead(const Stream& stream, int64_t index) {
  constexpr int64_t kElementsAhead = 256;
  const int64_t width = Access::width(stream);
  const auto ahead = reinterpret_cast<intptr_t>(stream.in) + (index + kElementsAhead) * width;
  for (int64_t line = 0; line < kPair * width; line += kCacheLine) {
    if (width == sizeof(float)) {
      prefetch_line<Cache::kL2>(ahead + line);
    } else {
      prefetch_line<Cache::kL1>(ahead + line);
    }
  }
  return Access::read(stream, index);
}

}  // namespace JK_TARGET
}  // namespace jk

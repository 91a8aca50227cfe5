// Reads and writes a stream as float32: eight elements in 128-bit accesses, or one alone.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/leaf.h"
#include "core/rounding.h"

#define JK_DEVICE __device__ __forceinline__
#define JK_HOST_DEVICE __host__ JK_DEVICE

namespace jk::cuda {

inline constexpr int kGroup = 8;

JK_DEVICE void prefetch_line([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// `half` is in the low 16 bits.
JK_DEVICE float widen(uint32_t half, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return bit_cast<float>(half << 16);
  return __half2float(__ushort_as_half(static_cast<uint16_t>(half)));
}

JK_DEVICE uint32_t narrow(float value, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return nearest_bfloat16(value) >> 16;
  return __half_as_ushort(__float2half_rn(value));
}

// Two values as one word, with the first in its low half.
JK_DEVICE uint32_t narrow_pair(float first, float second, Dtype dtype) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if (dtype == Dtype::kBfloat16) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
  }
#endif
  return narrow(first, dtype) | (narrow(second, dtype) << 16);
}

JK_DEVICE float read_one(const Stream& stream, int64_t index) {
  if (stream.dtype == Dtype::kFloat32) return static_cast<const float*>(stream.in)[index];
  return widen(static_cast<const uint16_t*>(stream.in)[index], stream.dtype);
}

JK_DEVICE void write_one(const Stream& stream, int64_t index, float value) {
  if (stream.dtype == Dtype::kFloat32) {
    static_cast<float*>(stream.out)[index] = value;
  } else {
    static_cast<uint16_t*>(stream.out)[index] = static_cast<uint16_t>(narrow(value, stream.dtype));
  }
}

// Where a thread's two runs of four elements start. A 16-bit stream needs them side by side.
struct GroupAt {
  int64_t first, second;
};

// A group's bits as they are loaded. Fetching and unpacking are separate steps, so that a thread
// can have all its loads in flight at once.
struct RawGroup {
  uint4 first, second;
};

struct Group {
  float values[kGroup];
};

JK_DEVICE RawGroup fetch(const Stream& stream, GroupAt at) {
  RawGroup raw{};
  const bool wide = stream.dtype == Dtype::kFloat32;
  const auto* bytes = static_cast<const char*>(stream.in);
  raw.first = *reinterpret_cast<const uint4*>(bytes + at.first * (wide ? 4 : 2));
  if (wide) raw.second = *reinterpret_cast<const uint4*>(bytes + at.second * 4);
  return raw;
}

template <Dtype kDtype>
JK_DEVICE Group unpack_halves(uint4 words) {
  return {{widen(words.x, kDtype), widen(words.x >> 16, kDtype), widen(words.y, kDtype),
           widen(words.y >> 16, kDtype), widen(words.z, kDtype), widen(words.z >> 16, kDtype),
           widen(words.w, kDtype), widen(words.w >> 16, kDtype)}};
}

JK_DEVICE Group unpack(RawGroup raw, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return unpack_halves<Dtype::kBfloat16>(raw.first);
  if (dtype == Dtype::kFloat16) return unpack_halves<Dtype::kFloat16>(raw.first);
  const auto as_float = [](uint32_t word) { return bit_cast<float>(word); };
  return {{as_float(raw.first.x), as_float(raw.first.y), as_float(raw.first.z),
           as_float(raw.first.w), as_float(raw.second.x), as_float(raw.second.y),
           as_float(raw.second.z), as_float(raw.second.w)}};
}

template <Dtype kDtype>
JK_DEVICE uint4 pack_halves(const Group& group) {
  const auto word = [&](int i) {
    return narrow_pair(group.values[i], group.values[i + 1], kDtype);
  };
  return {word(0), word(2), word(4), word(6)};
}

JK_DEVICE void write(const Stream& stream, GroupAt at, const Group& group) {
  if (stream.dtype == Dtype::kFloat32) {
    auto* floats = static_cast<float*>(stream.out);
    const float* v = group.values;
    *reinterpret_cast<float4*>(floats + at.first) = float4{v[0], v[1], v[2], v[3]};
    *reinterpret_cast<float4*>(floats + at.second) = float4{v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(stream.out) + at.first) =
        stream.dtype == Dtype::kBfloat16 ? pack_halves<Dtype::kBfloat16>(group)
                                         : pack_halves<Dtype::kFloat16>(group);
  }
}

}  // namespace jk::cuda

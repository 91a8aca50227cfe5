// Just enough of CUDA to run the real kernels on the host, for tests. Blocks run one after
// another; a block's threads are fibers that switch at barriers and shuffles.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __CUDA_RUNTIME_H__  // nvcc includes this file before any other, and so must the tests.
#define __builtin_assume(condition)
#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct dim3 {
  constexpr dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
using cudaStream_t = struct HostStream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace cuda_on_host {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void block_barrier();
// Every lane of the warp offers a value, and gets that of the lane it names.
uint64_t exchange(unsigned mask, uint64_t value, unsigned lane);
// A bit for each lane of the warp that says yes.
unsigned vote(unsigned mask, bool yes);
// Unlike those two, it orders the lanes' accesses to memory.
void warp_barrier(unsigned mask);
// Counts a division or root that a GPU's slow routine would take, because it is of a zero.
float counting_zeros(float operand, float result);
// Whether a copy has been enqueued since the last wait.
inline std::atomic<bool> copy_in_flight{false};

}  // namespace cuda_on_host

inline void __syncthreads() { cuda_on_host::block_barrier(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = cuda_on_host::exchange(mask, bits, (threadIdx.x % 32) ^ distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return __shfl_xor_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ lane);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return cuda_on_host::vote(mask, predicate != 0);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline void __syncwarp(unsigned mask) { cuda_on_host::warp_barrier(mask); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fsqrt_rn(float x) { return cuda_on_host::counting_zeros(x, std::sqrt(x)); }
inline float __fdiv_rn(float x, float y) { return cuda_on_host::counting_zeros(x, x / y); }

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid configuration"; }

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t /*stream*/) {
  if (bytes > 0) std::memset(to, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                                   cudaMemcpyKind /*kind*/, cudaStream_t /*stream*/) {
  if (bytes > 0) std::memcpy(to, from, bytes);
  cuda_on_host::copy_in_flight = true;
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
  cuda_on_host::copy_in_flight = false;
  return cudaSuccess;
}

inline constexpr unsigned cudaHostRegisterPortable = 1;
inline cudaError_t cudaHostRegister(void* /*memory*/, size_t /*bytes*/, unsigned /*flags*/) {
  return cudaSuccess;
}
inline void cudaHostUnregister(void* /*memory*/) {}

// For tests/gpu/tune.cu.
inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  return cudaSuccess;
}
inline void cudaFree(void* memory) { std::free(memory); }
using cudaEvent_t = std::chrono::steady_clock::time_point*;
inline cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new std::chrono::steady_clock::time_point;
  return cudaSuccess;
}
inline void cudaEventDestroy(cudaEvent_t event) { delete event; }
inline cudaError_t cudaEventRecord(cudaEvent_t event) {
  *event = std::chrono::steady_clock::now();
  return cudaSuccess;
}
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count();
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return cuda_on_host::run_grid(*config, [&] { kernel(arguments...); });
}

// Macros that let one header compile for every instruction set and for CUDA.
#pragma once

#ifdef __CUDACC__
#define JK_INLINE __device__ __forceinline__
#define JK_ANYWHERE __host__ JK_INLINE
#define JK_ASSUME(condition) __builtin_assume(condition)
#define JK_UNROLL_SLOTS JK_UNROLL
#define JK_UNROLL _Pragma("unroll")
#else
#define JK_INLINE inline __attribute__((always_inline))
#define JK_ANYWHERE JK_INLINE
#define JK_ASSUME(condition) ((condition) ? void() : __builtin_unreachable())
#define JK_UNROLL_SLOTS _Pragma("GCC unroll 5")
#define JK_UNROLL
#endif

// Inline code lives in a namespace per instruction set. Without one, the linker may pick the
// AVX copy of a shared function for the baseline code, which then dies with SIGILL.
#ifndef JK_TARGET
#define JK_TARGET host
#endif

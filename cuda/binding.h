// What the CUDA handlers share. Their operands are the CPU's; scratch memory is a further result.
#pragma once

#include "ffi/cursor.h"
#include "ffi/handlers.h"
#include "kernels.h"

#define JK_CAPTURABLE_HANDLER(name, function, ...) \
  XLA_FFI_DEFINE_HANDLER(name, function, (__VA_ARGS__), {ffi::Traits::kCmdBufferCompatible})

namespace jk {

inline auto with_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

inline CopyBytes copying_on(cudaStream_t stream, cudaMemcpyKind kind = cudaMemcpyDeviceToDevice) {
  return [=](void* to, const void* from, size_t bytes) {
    cuda::check(cudaMemcpyAsync(to, from, bytes, kind, stream));
  };
}

inline double* norm_partials(const ffi::AnyBuffer& scratch, int64_t count = cuda::kNormPartials) {
  require(scratch.size_bytes() >= count * sizeof(double), "the scratch array is too small");
  return static_cast<double*>(scratch.untyped_data());
}

}  // namespace jk

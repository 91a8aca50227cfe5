// The real CUDA handlers and kernels as one host library, which tests/support/emulation.py builds.
// It includes the sources that need XLA's headers, so that those are compiled only once.
#include "cuda_runtime.h"
#include "ffi/operands.h"

// XLA's CPU back end has no stream to give.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(const XLA_FFI_Api* /*api*/, XLA_FFI_ExecutionContext* /*ctx*/,
                                    DiagnosticEngine& /*diagnostic*/) {
    return Type{};
  }
};

#include "../../../cuda/dense_handlers.cc"
#include "../../../cuda/offload_handlers.cc"
#include "../../../cuda/sparse_handlers.cc"
#include "ffi/cursor.cc"
#include "ffi/operands.cc"
#include "ffi/sparse_operands.cc"
#include "ffi/tapes.cc"
#include "offload/call.cc"
#include "offload/file.cc"
#include "offload/generation.cc"
#include "offload/layout.cc"
#include "offload/store.cc"

extern "C" XLA_FFI_Handler* handler_named(const char* wanted) {
  for (const auto& [name, handler] : jk::handlers()) {
    if (std::string_view(name) == wanted) return handler;
  }
  return nullptr;
}

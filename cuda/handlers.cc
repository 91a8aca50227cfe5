// The CUDA custom calls. Their operands are the CPU's; scratch memory is a further result.
#include "core/handlers.h"

#include "core/operands.h"
#include "kernels.h"

namespace jk {
namespace {

ffi::Error dense_step(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view rule, ffi::Span<const int32_t> rows,
                      ffi::Span<const int32_t> flags) {
  return guarded([&] {
    const DenseCall call = decode_dense(operands, results, rule, rows, flags);
    cuda::enqueue_dense(stream, call.rule, call.leaves);
  });
}

ffi::Error global_norm(cudaStream_t stream, ffi::RemainingArgs operands,
                       ffi::ResultBufferR0<ffi::F32> norm, ffi::Result<ffi::AnyBuffer> scratch) {
  return guarded([&] {
    require(scratch->size_bytes() >= cuda::kNormPartials * sizeof(double),
            "the scratch array is too small");
    cuda::enqueue_norm(stream, decode_norm(operands), static_cast<double*>(scratch->untyped_data()),
                       norm->typed_data());
  });
}

ffi::Error copy_after(cudaStream_t stream, ffi::AnyBuffer value, ffi::RemainingArgs /*after*/,
                      ffi::Result<ffi::AnyBuffer> copy) {
  return guarded([&] {
    check_copy(value, *copy);
    cuda::check(cudaMemcpyAsync(copy->untyped_data(), value.untyped_data(), value.size_bytes(),
                                cudaMemcpyDeviceToDevice, stream));
  });
}

auto with_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

#define JK_CAPTURABLE_HANDLER(name, function, ...) \
  XLA_FFI_DEFINE_HANDLER(name, function, (__VA_ARGS__), {ffi::Traits::kCmdBufferCompatible})

JK_CAPTURABLE_HANDLER(kDenseStep, dense_step, bind_dense(with_stream()));
JK_CAPTURABLE_HANDLER(kGlobalNorm, global_norm, bind_norm(with_stream()).Ret<ffi::AnyBuffer>());
JK_CAPTURABLE_HANDLER(kCopyAfter, copy_after, bind_copy(with_stream()));

}  // namespace

std::vector<NamedHandler> handlers() {
  return {{"dense_step", kDenseStep}, {"global_norm", kGlobalNorm}, {"copy_after", kCopyAfter}};
}

}  // namespace jk

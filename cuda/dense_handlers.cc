// The CUDA custom calls for dense leaves.
#include "binding.h"
#include "ffi/each_member.h"

namespace jk {
namespace {

ffi::Error dense_step(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view rule, ffi::Span<const int32_t> rows,
                      ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts,
                      ffi::Span<const int64_t> cuts) {
  return catching_errors([&] {
    const DenseCall call =
        decode_dense({operands, results, copying_on(stream)}, rule, rows, flags, salts, cuts);
    cuda::enqueue_dense(stream, call.rule, call.leaves);
  });
}

ffi::Error global_norm(cudaStream_t stream, ffi::RemainingArgs operands,
                       ffi::ResultBufferR0<ffi::F32> norm, ffi::Result<ffi::AnyBuffer> scratch) {
  return catching_errors([&] {
    const FlaggedCall call = decode_norm(operands);
    cuda::enqueue_norm(stream, call.flag, call.leaves, norm_partials(*scratch), norm->typed_data());
  });
}

ffi::Error leaf_norms(cudaStream_t stream, ffi::RemainingArgs operands,
                      ffi::Result<ffi::AnyBuffer> norms, ffi::Result<ffi::AnyBuffer> scratch) {
  return catching_errors([&] {
    const FlaggedCall call = decode_norm(operands);
    cuda::enqueue_leaf_norms(stream, call.flag, call.leaves,
                             norm_partials(*scratch, cuda::count_leaf_partials(call.leaves)),
                             data_of<ffi::F32>(*norms, static_cast<int64_t>(call.leaves.size())));
  });
}

ffi::Error clear_if(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return catching_errors([&] {
    const FlaggedCall call = decode_clear({operands, results, copying_on(stream)}, results.size());
    cuda::enqueue_clear(stream, call.flag, call.leaves);
  });
}

ffi::Error copy_after(cudaStream_t stream, ffi::AnyBuffer value, ffi::RemainingArgs /*after*/,
                      ffi::Result<ffi::AnyBuffer> copy) {
  return catching_errors([&] {
    check_copy(value, *copy);
    copying_on(stream)(copy->untyped_data(), value.untyped_data(), value.size_bytes());
  });
}

XLA_FFI_Error* each_in_turn(XLA_FFI_CallFrame* frame) {
  return each_member(frame, [](int64_t count, const auto& task) {
    for (int64_t member = 0; member < count; ++member) task(member);
  });
}

JK_CAPTURABLE_HANDLER(kDenseStep, dense_step, bind_dense(with_stream()));
JK_CAPTURABLE_HANDLER(kGlobalNorm, global_norm, bind_norm(with_stream()).Ret<ffi::AnyBuffer>());
JK_CAPTURABLE_HANDLER(kLeafNorms, leaf_norms,
                      with_stream().RemainingArgs().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
JK_CAPTURABLE_HANDLER(kClearIf, clear_if, with_stream().RemainingArgs().RemainingRets());
JK_CAPTURABLE_HANDLER(kCopyAfter, copy_after, bind_copy(with_stream()));

}  // namespace

std::vector<NamedHandler> dense_handlers() {
  return {{"dense_step", kDenseStep}, {"global_norm", kGlobalNorm},  {"clear_if", kClearIf},
          {"copy_after", kCopyAfter}, {"each_member", each_in_turn}, {"leaf_norms", kLeafNorms}};
}

}  // namespace jk

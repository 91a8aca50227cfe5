// The CPU's custom calls for dense leaves.
#include <cmath>
#include <cstring>
#include <numeric>

#include "chunks.h"
#include "core/handlers.h"
#include "core/operands.h"
#include "dispatch.h"
#include "parallel.h"

namespace jk {
namespace {

ffi::Error dense_step(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view rule, ffi::Span<const int32_t> rows,
                      ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts) {
  return guarded([&] {
    const DenseCall call = decode_dense(operands, results, rule, rows, flags, salts);
    const DenseKernel kernel = active_kernels().dense[call.rule];
    const Chunks chunks(call.leaves);
    parallel_for(pool, chunks.count(),
                 [&](int64_t chunk) { chunks.for_each_piece(chunk, kernel); });
  });
}

ffi::Error global_norm(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::ResultBufferR0<ffi::F32> norm) {
  return guarded([&] {
    const std::vector<NormLeaf> leaves = decode_norm(operands);
    const auto sum_squares = active_kernels().sum_squares;
    const Chunks chunks(leaves);
    std::vector<double> sums(chunks.count());
    parallel_for(pool, chunks.count(), [&](int64_t chunk) {
      chunks.for_each_piece(chunk, [&](const NormLeaf& leaf, int64_t begin, int64_t end) {
        sums[chunk] += sum_squares(leaf, begin, end);
      });
    });
    *norm->typed_data() =
        static_cast<float>(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)));
  });
}

ffi::Error copy_after(ffi::AnyBuffer value, ffi::RemainingArgs /*after*/,
                      ffi::Result<ffi::AnyBuffer> copy) {
  return guarded([&] {
    check_copy(value, *copy);
    if (value.size_bytes() > 0)
      std::memmove(copy->untyped_data(), value.untyped_data(), value.size_bytes());
  });
}

XLA_FFI_DEFINE_HANDLER(kDenseStep, dense_step, bind_dense(with_pool()));
XLA_FFI_DEFINE_HANDLER(kGlobalNorm, global_norm, bind_norm(with_pool()));
XLA_FFI_DEFINE_HANDLER(kCopyAfter, copy_after, bind_copy(ffi::Ffi::Bind()));

}  // namespace

std::vector<NamedHandler> dense_handlers() {
  return {{"dense_step", kDenseStep}, {"global_norm", kGlobalNorm}, {"copy_after", kCopyAfter}};
}

}  // namespace jk

// The CPU's custom calls for dense leaves.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/tile.h"
#include "cpu/chunks.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/measure.h"
#include "cpu/parallel.h"
#include "cpu/step_leaves.h"
#include "ffi/cursor.h"
#include "ffi/each_member.h"
#include "ffi/handlers.h"

namespace jk {
namespace {

void prepare_new_results(const Leaf& leaf) {
  const auto prepare = [&](const Stream& stream) {
    if (stream.out != nullptr && stream.out != stream.in && stream.out != leaf.gradient.in)
      prepare_new_memory(stream.out, bytes_before(stream.dtype, leaf.size, leaf.width));
  };
  for (const Stream& stream : {leaf.param, leaf.update, leaf.remainder}) prepare(stream);
  for (const Stream& slot : leaf.state) prepare(slot);
}

ffi::Error dense_step(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view rule, ffi::Span<const int32_t> rows,
                      ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts,
                      ffi::Span<const int64_t> cuts) {
  return catching_errors([&] {
    const DenseCall call = decode_dense({operands, results}, rule, rows, flags, salts, cuts);
    for (const Leaf& leaf : call.leaves) prepare_new_results(leaf);
    step_leaves(pool, call.rule, call.leaves);
  });
}

// Like `dense_step`, but also takes norms. If measures[0] is set, a further result has the norm of
// each leaf's update. If measures[1] is set, a last result has the norm of each leaf's new
// parameter.
ffi::Error measured_step(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, std::string_view rule,
                         ffi::Span<const int32_t> rows, ffi::Span<const int32_t> flags,
                         ffi::Span<const uint32_t> salts, ffi::Span<const int64_t> cuts,
                         ffi::Span<const int32_t> measures) {
  return catching_errors([&] {
    require(measures.size() == 2, "`measures` has the wrong length");
    Cursor cursor(operands, results);
    Norms norms{};
    if (measures[1] != 0)
      norms.params = data_of<ffi::F32>(cursor.last_result(), static_cast<int64_t>(rows.size()));
    if (measures[0] != 0)
      norms.updates = data_of<ffi::F32>(cursor.last_result(), static_cast<int64_t>(rows.size()));
    const DenseCall call = decode_dense(cursor, rule, rows, flags, salts, cuts);
    require(call.leaves.size() == rows.size(), "an empty leaf cannot be measured");
    for (const Leaf& leaf : call.leaves) {
      require(norms.params == nullptr || leaf.param.out != nullptr,
              "a measured parameter is not written");
      require(leaf.sharing == Sharing::kNone, "a leaf that shares blocks cannot be measured");
      prepare_new_results(leaf);
    }
    step_and_measure(pool, call.rule, call.leaves, norms);
  });
}

// Takes a dense step's operands, and only reads them. Its one result has a row of kMaxResults for
// each leaf: the sums of its tape's results.
ffi::Error tape_sums(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     std::string_view rule, ffi::Span<const int32_t> rows,
                     ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts,
                     ffi::Span<const int64_t> cuts) {
  return catching_errors([&] {
    Cursor cursor(operands, results);
    cursor.only_read();
    float* out =
        data_of<ffi::F32>(cursor.last_result(), static_cast<int64_t>(rows.size()) * kMaxResults);
    const DenseCall call = decode_dense(cursor, rule, rows, flags, salts, cuts);
    require(call.tapes && call.leaves.size() == rows.size(), "sums need tapes, and no empty leaf");
    using Sums = std::array<double, kMaxResults>;
    const auto sum = [](const Leaf& leaf, int64_t begin, int64_t end) {
      Sums sums{};
      active_kernels().sum_tape(leaf, begin, end, sums.data());
      return sums;
    };
    const std::vector<Sums> sums = sum_by_leaf<Sums>(pool, call.leaves, sum);
    for (size_t i = 0; i < sums.size() * kMaxResults; ++i)
      out[i] = static_cast<float>(sums[i / kMaxResults][i % kMaxResults]);
  });
}

ffi::Error global_norm(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::ResultBufferR0<ffi::F32> norm) {
  return catching_errors([&] {
    FlaggedCall call = decode_norm(operands);
    if (is_set(call.flag)) call.leaves.clear();
    const auto sum_squares = active_kernels().sum_squares;
    const Chunks chunks(call.leaves);
    std::vector<double> sums(chunks.count());
    parallel_for(pool, chunks.count(), [&](int64_t chunk) {
      chunks.for_each_piece(chunk, [&](const Values& leaf, int64_t begin, int64_t end) {
        sums[chunk] += sum_squares(leaf, begin, end);
      });
    });
    *norm->typed_data() = saturated(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)));
  });
}

ffi::Error leaf_norms(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                      ffi::Result<ffi::AnyBuffer> result) {
  return catching_errors([&] {
    const FlaggedCall call = decode_norm(operands);
    float* norms = data_of<ffi::F32>(*result, static_cast<int64_t>(call.leaves.size()));
    std::fill_n(norms, call.leaves.size(), 0.0F);
    if (is_set(call.flag)) return;
    using Sum = std::array<double, 1>;
    const auto sum = [](const Values& leaf, int64_t begin, int64_t end) {
      return Sum{active_kernels().sum_squares(leaf, begin, end)};
    };
    for (const Sum& total : sum_by_leaf<Sum>(pool, call.leaves, sum))
      *norms++ = saturated(std::sqrt(total[0]));
  });
}

ffi::Error clear_if(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return catching_errors([&] {
    const FlaggedCall call = decode_clear({operands, results}, results.size());
    if (!is_set(call.flag)) return;
    const Chunks chunks(call.leaves);
    parallel_for(pool, chunks.count(), [&](int64_t chunk) {
      chunks.for_each_piece(chunk, [](const Values& leaf, int64_t begin, int64_t end) {
        const int64_t bytes = byte_width(leaf.stream.dtype);
        std::memset(static_cast<char*>(leaf.stream.out) + begin * bytes, 0, (end - begin) * bytes);
      });
    });
  });
}

ffi::Error copy_after(ffi::AnyBuffer value, ffi::RemainingArgs /*after*/,
                      ffi::Result<ffi::AnyBuffer> copy) {
  return catching_errors([&] {
    check_copy(value, *copy);
    if (value.size_bytes() > 0)
      std::memmove(copy->untyped_data(), value.untyped_data(), value.size_bytes());
  });
}

XLA_FFI_Error* each_in_parallel(XLA_FFI_CallFrame* frame) {
  return each_member(frame, [&](int64_t count, const auto& task) {
    ffi::DiagnosticEngine diagnostic;
    auto pool = ffi::CtxDecoding<ffi::ThreadPool>::Decode(frame->api, frame->ctx, diagnostic);
    if (!pool) throw std::runtime_error("XLA has no pool of threads");
    parallel_for(*pool, count, task);
  });
}

XLA_FFI_DEFINE_HANDLER(kDenseStep, dense_step, bind_dense(with_pool()));
XLA_FFI_DEFINE_HANDLER(kMeasuredStep, measured_step,
                       bind_dense(with_pool()).Attr<ffi::Span<const int32_t>>("measures"));
XLA_FFI_DEFINE_HANDLER(kTapeSums, tape_sums, bind_dense(with_pool()));
XLA_FFI_DEFINE_HANDLER(kGlobalNorm, global_norm, bind_norm(with_pool()));
XLA_FFI_DEFINE_HANDLER(kLeafNorms, leaf_norms, with_pool().RemainingArgs().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kClearIf, clear_if, with_pool().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kCopyAfter, copy_after, bind_copy(ffi::Ffi::Bind()));

}  // namespace

std::vector<NamedHandler> dense_handlers() {
  return {
      {"dense_step", kDenseStep},        {"global_norm", kGlobalNorm},     {"clear_if", kClearIf},
      {"copy_after", kCopyAfter},        {"measured_step", kMeasuredStep}, {"tape_sums", kTapeSums},
      {"each_member", each_in_parallel}, {"leaf_norms", kLeafNorms}};
}

}  // namespace jk

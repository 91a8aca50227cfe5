// The CUDA custom call for a state in files. Unlike the others it waits for the device, so XLA
// must not capture it in a graph.
#include "binding.h"
#include "offload/call.h"

namespace jk {
namespace {

offload::Pool::Memory pinned(int64_t bytes) {
  void* memory = nullptr;
  cuda::check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable));
  return {static_cast<char*>(memory), [](char* own) { cudaFreeHost(own); }};
}

ffi::Error offloaded_step(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Dictionary attributes) {
  return catching_errors([&] {
    static offload::Pool& pool = *new offload::Pool(pinned);  // Never freed: CUDA may exit first.
    const CopyBytes copy = copying_on(stream, cudaMemcpyDefault);
    const auto wait = [&] { cuda::check(cudaStreamSynchronize(stream)); };

    const offload::Call call = offload::decode_call({operands, results, copy}, attributes, true);
    offload::Handle handle{std::vector<uint32_t>(call.handle_words)};
    const size_t handle_bytes = call.handle_words * sizeof(uint32_t);
    bool skip = false;
    copy(&skip, call.skip, sizeof skip);
    copy(handle.words.data(), call.handle, handle_bytes);
    wait();
    if (!skip) {
      offload::run(call, handle, pool, [&](const offload::Piece& piece, const auto& leaves) {
        copy(call.scratch, piece.blocks, piece.bytes);
        cuda::enqueue_dense(stream, call.rule, leaves);
        copy(piece.blocks, call.scratch, piece.bytes);
        wait();
      });
    }
    copy(call.new_handle, handle.words.data(), handle_bytes);
    wait();
  });
}

XLA_FFI_DEFINE_HANDLER(kOffloadedStep, offloaded_step, offload::bind_call(with_stream()));

}  // namespace

std::vector<NamedHandler> offload_handlers() { return {{"offloaded_step", kOffloadedStep}}; }

}  // namespace jk

// The CUDA custom call for a state in files. Unlike the others it waits for the device, so XLA
// must not capture it in a graph.
#include <cstdlib>
#include <memory>
#include <new>

#include "binding.h"
#include "offload/call.h"

namespace jk {
namespace {

// Direct I/O needs whole pages, which `cudaHostAlloc` does not promise.
offload::Pool::Memory pinned(int64_t bytes) {
  std::unique_ptr<char, void (*)(void*)> memory(
      static_cast<char*>(std::aligned_alloc(offload::kBlock, bytes)), std::free);
  if (!memory) throw std::bad_alloc();
  cuda::check(cudaHostRegister(memory.get(), bytes, cudaHostRegisterPortable));
  return {memory.release(), [](char* allocation) {
            cudaHostUnregister(allocation);
            std::free(allocation);
          }};
}

// Enqueues work that uses host memory, and waits for it. It waits after an error too, since the
// memory is reused or freed as soon as that is thrown.
template <class Enqueue>
void run_to_end(cudaStream_t stream, Enqueue enqueue) {
  try {
    enqueue();
  } catch (...) {
    cudaStreamSynchronize(stream);
    throw;
  }
  cuda::check(cudaStreamSynchronize(stream));
}

ffi::Error offloaded_step(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Dictionary attributes) {
  return catching_errors([&] {
    static auto& pools = *new offload::Pools(pinned);  // Never freed: CUDA may exit first.
    const CopyBytes copy = copying_on(stream, cudaMemcpyDefault);

    const offload::Call call = offload::decode_call({operands, results, copy}, attributes, true);
    offload::Handle handle{std::vector<uint32_t>(call.handle_words)};
    const size_t handle_bytes = call.handle_words * sizeof(uint32_t);
    bool skip = false;
    run_to_end(stream, [&] {
      copy(&skip, call.skip, sizeof skip);
      copy(handle.words.data(), call.handle, handle_bytes);
    });
    if (!skip) {
      offload::run(call, handle, pools, [&](const offload::Piece& piece, const auto& leaves) {
        run_to_end(stream, [&] {
          copy(call.scratch, piece.blocks, piece.bytes);
          cuda::enqueue_dense(stream, call.rule, leaves);
          copy(piece.blocks, call.scratch, piece.bytes);
        });
      });
    }
    run_to_end(stream, [&] { copy(call.new_handle, handle.words.data(), handle_bytes); });
  });
}

XLA_FFI_DEFINE_HANDLER(kOffloadedStep, offloaded_step, offload::bind_call(with_stream()));

}  // namespace

std::vector<NamedHandler> offload_handlers() { return {{"offloaded_step", kOffloadedStep}}; }

}  // namespace jk

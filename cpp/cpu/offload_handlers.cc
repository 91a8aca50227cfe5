// The CPU's custom call for a state in files. The kernels work in the buffers that the disk fills.
#include <algorithm>

#include "core/tile.h"
#include "cpu/host_pool.h"
#include "cpu/parallel.h"
#include "cpu/step_leaves.h"
#include "ffi/handlers.h"
#include "offload/call.h"

namespace jk {
namespace {

ffi::Error offloaded_step(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Dictionary attributes) {
  return catching_errors([&] {
    const offload::Call call = offload::decode_call({operands, results}, attributes, false);
    offload::Handle handle{{call.handle, call.handle + call.handle_words}};
    if (!is_set(call.skip)) {
      offload::run(call, handle, host_pools(),
                   [&](const offload::Piece& /*piece*/, const std::vector<Leaf>& leaves) {
                     step_leaves(pool, call.rule, leaves);
                   });
    }
    std::copy(handle.words.begin(), handle.words.end(), call.new_handle);
  });
}

XLA_FFI_DEFINE_HANDLER(kOffloadedStep, offloaded_step, offload::bind_call(with_pool()));

}  // namespace

std::vector<NamedHandler> offload_handlers() { return {{"offloaded_step", kOffloadedStep}}; }

}  // namespace jk

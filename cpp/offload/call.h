// A dense step whose state is in a `Store`, for the CPU and CUDA handlers alike.
#pragma once

#include <functional>
#include <vector>

#include "ffi/cursor.h"
#include "offload/store.h"

namespace jk::offload {

struct Call {
  int rule;
  Store store;
  uint64_t place;
  bool writes;
  size_t first_leaf, end_leaf;  // The span of stored leaves that this call passes over.
  std::vector<Leaf> leaves;     // One for each stored leaf, of size 0 if it takes no step.
  // These are in the back end's memory.
  const bool* skip;
  const uint32_t* handle;
  uint32_t* new_handle;
  size_t handle_words;
  char* scratch;  // Room for one piece, if the back end cannot work in the pool.
  Tapes tapes;
  // If this is set, the handle's last word is the number of this device's shard, which is appended
  // to the directory's path.
  bool is_sharded;
};

// The operands and results are those of a dense step without the state. Two more operands follow: a
// flag that skips the whole step, and the handle. The new handle is one more result, and with
// `scratch` a scratch array comes after it.
//
// The attribute `stored` gives each leaf's position in the layout. A leaf that shares blocks with
// other devices has its scales among the operands. Only a step on a mesh has the attribute `cuts`.
Call decode_call(Cursor cursor, ffi::Dictionary attributes, bool scratch);

template <class Binding>
auto bind_call(Binding&& binding) {
  return std::forward<Binding>(binding).RemainingArgs().RemainingRets().Attrs();
}

// Steps a piece. The leaves' state is in the call's scratch if it has any, or else in the piece.
using StepPiece = std::function<void(const Piece& piece, const std::vector<Leaf>& leaves)>;

void run(const Call& call, Handle& handle, Pools& pools, const StepPiece& step_piece);

}  // namespace jk::offload

// Turns a custom call's operands into leaves, for the CPU and CUDA handlers alike.
//
// Everything is checked before a kernel runs, so that no call can reach outside its buffers.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "core/leaf.h"
#include "core/tape.h"
#include "xla/ffi/api/ffi.h"

namespace jk {

namespace ffi = xla::ffi;

// Runs a handler's body. No exception may cross into XLA.
template <class Body>
ffi::Error catching_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxopt_kernels: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxopt_kernels: ") + error.what());
  }
}

// Throws std::invalid_argument unless the condition holds.
void require(bool condition, const char* problem);

class Cursor;

using Tapes = std::shared_ptr<const std::vector<Tape>>;

struct DenseCall {
  int rule;
  std::vector<Leaf> leaves;
  Tapes tapes;  // What the leaves' `tape`s point to, if they have any.
};

// Operands: a float32 matrix of scalars, then for each leaf its gradient, parameter, key, skip flag
// and state. Results: for each leaf its new parameter, update and new state.
//
// A leaf's entry in `flags` says which of the parameter, the new parameter and the update are
// there. Its entry in `rows` says which row of the matrix has its scalars. `cuts` is empty, or
// holds the cuts of every leaf (see `set_cuts`). A leaf that is skipped leaves its update
// unwritten.
DenseCall decode_dense(Cursor cursor, std::string_view rule, ffi::Span<const int32_t> rows,
                       ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts,
                       ffi::Span<const int64_t> cuts);

template <class Binding>
auto bind_dense(Binding&& binding) {
  return std::forward<Binding>(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("rule")
      .template Attr<ffi::Span<const int32_t>>("rows")
      .template Attr<ffi::Span<const int32_t>>("flags")
      .template Attr<ffi::Span<const uint32_t>>("salts")
      .template Attr<ffi::Span<const int64_t>>("cuts");
}

struct FlaggedCall {
  const bool* flag;
  std::vector<Values> leaves;
};

// Operands: the leaves, after a boolean if there is one. When that is true, the norm is 0.
FlaggedCall decode_norm(ffi::RemainingArgs operands);

// Operands: a boolean, then the leaves. Results: the same leaves, in place, and zero if it is true.
FlaggedCall decode_clear(Cursor cursor, size_t leaves);

template <class Binding>
auto bind_norm(Binding&& binding) {
  return std::forward<Binding>(binding).RemainingArgs().template Ret<ffi::BufferR0<ffi::F32>>();
}

// Sets the cuts of leaf number `index` in a call with `leaves` leaves. `cuts` is empty, or has
// kMaxCuts pairs of a run and a gap for each leaf.
void set_cuts(Leaf& leaf, ffi::Span<const int64_t> cuts, size_t index, size_t leaves);

// Checks the call `copy_after`, which copies a small array. The call's other operands are not read:
// they only make XLA run it after they are computed.
void check_copy(const ffi::AnyBuffer& value, const ffi::AnyBuffer& copy);

template <class Binding>
auto bind_copy(Binding&& binding) {
  return std::forward<Binding>(binding)
      .template Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>();
}

}  // namespace jk

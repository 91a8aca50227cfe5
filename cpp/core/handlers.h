// What a back end offers to XLA.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jk {

// Raised whenever the Python package and the native modules stop fitting each other.
inline constexpr int kInterfaceVersion = 1;

struct NamedHandler {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Each back end defines it, with the same names and the same operands.
std::vector<NamedHandler> handlers();

}  // namespace jk

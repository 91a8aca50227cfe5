// What a back end offers to XLA.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jk {

// Raised whenever the Python package and the native modules stop fitting each other.
inline constexpr int kInterfaceVersion = 10;

struct NamedHandler {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Each back end defines these three. Handlers of the same name take the same operands.
std::vector<NamedHandler> dense_handlers();
std::vector<NamedHandler> sparse_handlers();
std::vector<NamedHandler> offload_handlers();

inline std::vector<NamedHandler> handlers() {
  std::vector<NamedHandler> all = dense_handlers();
  for (const NamedHandler& handler : sparse_handlers()) all.push_back(handler);
  for (const NamedHandler& handler : offload_handlers()) all.push_back(handler);
  return all;
}

}  // namespace jk

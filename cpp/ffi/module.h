// The part of a Python module that every back end has.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/handlers.h"

namespace jk {

inline void export_handlers(nanobind::module_& module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.attr("JAXLIB_VERSION") = JK_JAXLIB_VERSION;
  module.def("handlers", [] {
    nanobind::dict capsules;
    for (const auto& [name, handler] : handlers())
      capsules[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
    return capsules;
  });
}

}  // namespace jk

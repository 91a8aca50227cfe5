#pragma once

#include <nanobind/nanobind.h>

namespace jk::offload { void export_stores(nanobind::module_& module); }  // namespace jk::offload

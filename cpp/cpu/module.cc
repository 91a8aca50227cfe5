#include "ffi/module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cpu/dispatch.h"
#include "cpu/store_bindings.h"
#include "ffi/cursor.h"

NB_MODULE(_cpu, module) {
  jk::export_handlers(module);
  jk::offload::export_stores(module);
  // Each dense rule's name, number of slots and number of scalars.
  module.def("dense_rules", [] {
    nanobind::list rules;
    for (const jk::RuleShape& rule : jk::shapes_of(jk::DenseRules{}))
      rules.append(nanobind::make_tuple(rule.name, rule.slots, rule.scalars));
    return rules;
  });
  module.def("supported_instruction_sets", jk::supported_instruction_sets);
  module.def("select_instruction_set", jk::select_instruction_set);
  module.def("active_instruction_set", jk::active_instruction_set);
}

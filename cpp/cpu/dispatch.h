// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace jk {

// The sets that this CPU runs, best first.
std::vector<std::string> supported_instruction_sets();

// Throws std::invalid_argument unless the set is supported.
void select_instruction_set(std::string_view name);

const char* active_instruction_set();
const Kernels& active_kernels();

}  // namespace jk

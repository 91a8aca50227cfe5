// Reads the tapes of a call, which come in the place of its rule's name.
#pragma once

#include <string_view>
#include <vector>

#include "core/tape.h"

namespace jk {

inline constexpr std::string_view kTapePrefix = "tape/";

// The text is kTapePrefix, followed by a tape for each leaf, separated by ";". A tape is a list of
// numbers, separated by ",": how many slots, scalars and results it has, the index of each result,
// and then the six members of each Instruction. Throws std::invalid_argument if an instruction
// reads a value that is not set before it.
std::vector<Tape> parse_tapes(std::string_view text);

}  // namespace jk

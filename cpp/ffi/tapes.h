// Reads the tapes of a call, which come in the place of its rule's name.
#pragma once

#include <string_view>
#include <vector>

#include "core/tape.h"

namespace jk {

inline constexpr std::string_view kTapePrefix = "tape/";

// The text is kTapePrefix, and a tape for each leaf with ";" between. A tape is numbers with ","
// between: its slots, its scalars, how many results it has, those, and then the members of each
// instruction. Throws std::invalid_argument unless each reads only values that are set before it.
std::vector<Tape> parse_tapes(std::string_view text);

}  // namespace jk

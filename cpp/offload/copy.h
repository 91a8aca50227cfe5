// Copies memory on several threads, since one cannot keep the memory busy.
#pragma once

#include <cstdint>
#include <vector>

namespace jk::offload {

// About what one thread copies in the time that it takes to start another.
inline constexpr int64_t kLeastBytesPerThread = int64_t{8} << 20;

struct Copy {
  char* to;
  const char* from;
  int64_t bytes;
};

// Any lengths and alignments. No two ranges may overlap.
void copy_all(const std::vector<Copy>& copies);

}  // namespace jk::offload

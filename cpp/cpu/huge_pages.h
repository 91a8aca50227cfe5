#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace jk {

// Asks that memory not yet touched be mapped in huge pages. It is only advice, and changes no data.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t before = reinterpret_cast<uintptr_t>(memory) % page;
  madvise(static_cast<char*>(memory) - before, before + bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace jk

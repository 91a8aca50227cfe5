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

// A result that overwrites no operand is in memory that XLA maps anew for each step. Faulting that
// in, 4 KiB at a time, takes longer than the step itself, so this asks for huge pages. The range is
// widened to whole huge pages, or a small result would get none. That helps because a step's
// temporaries share one mapping.
inline void prepare_new_memory(void* memory, int64_t bytes) {
  constexpr int64_t kWorthASystemCall = int64_t{1} << 17;
  constexpr uintptr_t kHugePage = uintptr_t{1} << 21;
  if (bytes < kWorthASystemCall) return;
  const uintptr_t before = reinterpret_cast<uintptr_t>(memory) % kHugePage;
  const uintptr_t pages = (before + bytes + kHugePage - 1) / kHugePage;
  prefer_huge_pages(static_cast<char*>(memory) - before, static_cast<int64_t>(pages * kHugePage));
}

}  // namespace jk

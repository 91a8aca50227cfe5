#include "cpu/host_pool.h"

#include <cstdlib>
#include <new>

#include "cpu/huge_pages.h"

namespace jk {
namespace {

offload::Pool::Memory allocate(int64_t bytes) {
  // With huge pages, a transfer is a few long runs of memory and not a thousand short ones.
  constexpr size_t kHugePage = size_t{2} << 20;
  void* memory = nullptr;
  if (posix_memalign(&memory, kHugePage, bytes) != 0) throw std::bad_alloc();
  prefer_huge_pages(memory, bytes);
  return {static_cast<char*>(memory), [](char* allocation) { std::free(allocation); }};
}

}  // namespace

offload::Pools& host_pools() {
  // Never freed, since a step may still be running when the process exits.
  static auto& pools = *new offload::Pools(allocate);
  return pools;
}

}  // namespace jk

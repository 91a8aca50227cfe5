// Prints a digest of every kernel's results for each instruction set that this CPU runs.
// All digests, on all machines, must be equal: see check.sh.
#include <cinttypes>
#include <cstdio>

#include "cases.h"
#include "dispatch.h"
#include "flush_subnormals.h"

namespace jk {

namespace generic16 { extern const Kernels kKernels; }

namespace testing {
namespace {

uint64_t digest_of(const Kernels& kernels) {
  const FlushSubnormals flush;
  uint64_t hash = 0;
  const std::vector<int> slots = slots_of(DenseRules{});
  for (size_t rule = 0; rule < slots.size(); ++rule) {
    Arrays arrays;
    for (const DenseLeaf& leaf : dense_leaves(arrays, slots[rule])) {
      const double sum = kernels.sum_squares({leaf.size, leaf.gradient}, 0, leaf.size);
      hash = Arrays::mix(hash, is_number(sum) ? bit_cast<uint64_t>(sum) : 0);
      kernels.dense[rule](leaf, 0, leaf.size);
    }
    hash = Arrays::mix(hash, arrays.digest());
  }
  return hash;
}

}  // namespace
}  // namespace testing
}  // namespace jk

int main() {
  for (const std::string& name : jk::supported_instruction_sets()) {
    jk::select_instruction_set(name);
    std::printf("%016" PRIx64 " %s\n", jk::testing::digest_of(jk::active_kernels()), name.c_str());
  }
  std::printf("%016" PRIx64 " generic16\n", jk::testing::digest_of(jk::generic16::kKernels));
}

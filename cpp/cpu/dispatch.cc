#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jk {

namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace generic16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

#ifdef __x86_64__
[[maybe_unused]] bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// Clang before 19 cannot ask __builtin_cpu_supports for F16C.
[[maybe_unused]] bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef JK_HAS_AVX512_BF16
  if (has_avx512() && __builtin_cpu_supports("avx512bf16"))
    sets.push_back({"avx512_bf16", &avx512_bf16::kKernels});
#endif
#ifdef JK_HAS_AVX512
  if (has_avx512()) sets.push_back({"avx512", &avx512::kKernels});
#endif
#ifdef JK_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c())
    sets.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef JK_HAS_NEON
  sets.push_back({"neon", &neon::kKernels});
#endif
#ifdef JK_HAS_GENERIC16
  sets.push_back({"generic16", &generic16::kKernels});
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

std::atomic<size_t> active_index{0};

}  // namespace

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.emplace_back(set.name);
  return names;
}

void select_instruction_set(std::string_view name) {
  for (size_t i = 0; i < supported().size(); ++i) {
    if (supported()[i].name == name) {
      active_index = i;
      return;
    }
  }
  throw std::invalid_argument("this CPU has no instruction set named '" + std::string(name) + "'");
}

const char* active_instruction_set() { return supported()[active_index].name; }
const Kernels& active_kernels() { return *supported()[active_index].kernels; }

}  // namespace jk

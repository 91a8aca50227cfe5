// Prints a digest of every kernel's results for each instruction set that this CPU runs.
// All digests, on all machines, must be equal: see check.sh.
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <functional>

#include "cases.h"
#include "core/bags.h"
#include "cpu/dispatch.h"
#include "cpu/flush_subnormals.h"
#include "sparse_cases.h"

#ifdef JK_CUDA_ON_HOST
#include "../../cuda/kernels.h"
#endif

namespace jk::testing {
namespace {

// One way to run the kernels, on all the leaves at once.
struct Target {
  std::string name;
  std::function<void(int, const std::vector<Leaf>&)> dense;
  std::function<float(const std::vector<Values>&)> norm;
  std::function<void(const Lengths&)> bounds;
  std::function<void(const BagCall&)> bags;
  std::function<float(const SortedRows&)> sparse_norm;
  std::function<void(const SparseCall&)> sparse;
};

Target cpu_target(const std::string& name, const Kernels& kernels) {
  return {name,
          [&kernels](int rule, const std::vector<Leaf>& leaves) {
            for (const Leaf& leaf : leaves) {
              const int64_t cut = leaf.size / 128 * 64;  // As between two threads.
              kernels.dense[rule](leaf, cut, leaf.size);
              kernels.dense[rule](leaf, 0, cut);
            }
          },
          [&kernels](const std::vector<Values>& leaves) {
            double sum = 0;
            for (const Values& leaf : leaves) sum += kernels.sum_squares(leaf, 0, leaf.size);
            return static_cast<float>(std::sqrt(sum));
          },
          [](const Lengths& own) {
            for (int64_t run = 0; run < own.runs; ++run)
              write_bounds(own, run * own.bags, (run + 1) * own.bags, 0);
          },
          [&kernels](const BagCall& call) { kernels.sum_bags(call, 0, call.bags.count); },
          [&kernels](const SortedRows& rows) {
            kernels.sum_segments(rows, 0, rows.entries / kSegment);
            return static_cast<float>(std::sqrt(kernels.sum_row_squares(rows, 0, rows.entries)));
          },
          [&kernels](const SparseCall& call) {
            kernels.sum_segments(call.gradient, 0, call.gradient.entries / kSegment);
            // In two ranges, as two threads would.
            const int64_t count = call.every_row ? call.gradient.table_rows : call.gradient.entries;
            kernels.sparse[call.rule](call, count / 3, count);
            kernels.sparse[call.rule](call, 0, count / 3);
          }};
}

#ifdef JK_CUDA_ON_HOST
Target cuda_target() {
  return {
      "cuda_on_host",
      [](int rule, const std::vector<Leaf>& leaves) { cuda::enqueue_dense(nullptr, rule, leaves); },
      [](const std::vector<Values>& leaves) {
        std::vector<double> partials(cuda::kNormPartials, -1.0);
        float norm = 0;
        cuda::enqueue_norm(nullptr, nullptr, leaves, partials.data(), &norm);
        return norm;
      },
      [](const Lengths& own) { cuda::enqueue_bounds(nullptr, {own}); },
      [](const BagCall& call) { cuda::enqueue_bags(nullptr, {call}); },
      [](const SortedRows& rows) {
        std::vector<double> partials(cuda::kNormPartials, -1.0);
        float norm = 0;
        cuda::enqueue_sparse_norm(nullptr, {rows}, partials.data(), &norm);
        return norm;
      },
      [](const SparseCall& call) { cuda::enqueue_sparse(nullptr, {call}); }};
}
#endif

template <class... Rules>
uint64_t sparse_digest(const Target& target, RuleList<Rules...> /*rules*/, int stride = 1) {
  uint64_t hash = 0;
  for (int variant = 0; variant < 60; variant += stride) {
    Arrays arrays;
    SparseCase inputs(arrays, variant);
    target.bounds(inputs.lengths());
    target.bags(inputs.bag_call());
    hash = Arrays::mix(hash, bits_of(target.sparse_norm(inputs.sorted())));
    int rule = 0;
    (target.sparse(inputs.step_call<Rules>(rule++)), ...);
    hash = Arrays::mix(hash, arrays.digest());
  }
  return hash;
}

// CUDA has no kernel for tapes, so its line has this part from the CPU's.
uint64_t tape_digest(const Kernels& kernels) {
  std::mt19937 generator;
  Arrays arrays;
  const size_t number = slots_of(DenseRules{}).size();
  for (int slots = 0; slots <= kMaxSlots; slots += 2) {
    for (Leaf leaf : usual_leaves(arrays, slots)) {
      if (leaf.remainder.in != nullptr) continue;  // A NaN's remainder differs between processors.
      const Tape tape = any_tape(generator, slots, 9);
      leaf.tape = &tape;
      double sums[kMaxResults] = {};
      kernels.sum_tape(leaf, 0, leaf.size, sums);
      auto* kept = static_cast<float*>(arrays.random(kMaxResults, Dtype::kFloat32));
      for (const double sum : sums) *kept++ = static_cast<float>(sum);
      kernels.dense[number](leaf, 0, leaf.size);
    }
  }
  return arrays.digest();
}

void print_digest(const Target& target) {
  const FlushSubnormals flush;
  uint64_t hash = sparse_digest(target, SparseRules{});
  const std::vector<int> slots = slots_of(DenseRules{});
  for (size_t rule = 0; rule < slots.size(); ++rule) {
    Arrays arrays;
    target.dense(static_cast<int>(rule), dense_leaves(arrays, slots[rule]));
    target.dense(static_cast<int>(rule), precise_leaves(arrays, slots[rule]));
    target.dense(static_cast<int>(rule), usual_leaves(arrays, slots[rule]));
    hash = Arrays::mix(hash, arrays.digest());
  }
  hash = Arrays::mix(hash, tape_digest(active_kernels()));
  Arrays arrays;
  hash = Arrays::mix(hash, bits_of(target.norm(norm_leaves(arrays))));
  std::printf("%016" PRIx64 " %s\n", hash, target.name.c_str());
}

}  // namespace
}  // namespace jk::testing

int main() {
  using namespace jk::testing;
#if defined(__SANITIZE_THREAD__) && defined(JK_CUDA_ON_HOST)
  // Looking for races is slow, so it takes only enough cases to reach each kernel.
  const Target target = cuda_target();
  Arrays arrays;
  sparse_digest(target, jk::SparseRules{}, 19);
  target.dense(2, usual_leaves(arrays, jk::Adam::kSlots));
  target.norm({{4099, {arrays.random(4099, jk::Dtype::kFloat32), nullptr, jk::Dtype::kFloat32}}});
  return 0;
#endif
  for (const std::string& name : jk::supported_instruction_sets()) {
    jk::select_instruction_set(name);
    print_digest(cpu_target(name, jk::active_kernels()));
  }
#ifdef JK_CUDA_ON_HOST
  print_digest(cuda_target());
#endif
}

// One optimizer step on many leaves, in any mix of dtypes: a block for each span.
#include <array>

#include "core/rules.h"
#include "core/tile.h"
#include "kernels.h"
#include "launch.cuh"

namespace jk::cuda {
namespace {

// One launch for each custom call: see LEAVES_PER_CALL in jaxopt_kernels/_xla/operation.py.
using DenseBatch = Batch<PlainLeaf, 64>;

template <class Rule>
JK_DEVICE void step_group(const Rule& rule, float factor, const PlainLeaf& leaf, GroupAt at) {
  const RawGroup raw_gradient = fetch(leaf.gradient, at);
  const RawGroup raw_param = leaf.param.in != nullptr ? fetch(leaf.param, at) : RawGroup{};
  RawGroup raw_state[kMaxSlots];
#pragma unroll
  for (int slot = 0; slot < Rule::kSlots; ++slot) raw_state[slot] = fetch(leaf.state[slot], at);

  const Group g = unpack(raw_gradient, leaf.gradient.dtype);
  Group p = unpack(raw_param, leaf.param.dtype);
  Group state[kMaxSlots];
#pragma unroll
  for (int slot = 0; slot < Rule::kSlots; ++slot)
    state[slot] = unpack(raw_state[slot], leaf.state[slot].dtype);

  Group update;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    float slots[kMaxSlots];
#pragma unroll
    for (int slot = 0; slot < Rule::kSlots; ++slot) slots[slot] = state[slot].values[i];
    update.values[i] = rule.step(g.values[i] * factor, p.values[i], slots);
    p.values[i] += update.values[i];
#pragma unroll
    for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot].values[i] = slots[slot];
  }

#pragma unroll
  for (int slot = 0; slot < Rule::kSlots; ++slot) write(leaf.state[slot], at, state[slot]);
  if (leaf.param.out != nullptr) write(leaf.param, at, p);
  if (leaf.update.out != nullptr) write(leaf.update, at, update);
}

template <class Rule>
JK_DEVICE void step_one(const Rule& rule, float factor, const PlainLeaf& leaf, int64_t index) {
  const float g = read_one(leaf.gradient, index);
  const float p = leaf.param.in != nullptr ? read_one(leaf.param, index) : 0.0F;
  float state[kMaxSlots];
#pragma unroll
  for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot] = read_one(leaf.state[slot], index);
  const float update = rule.step(g * factor, p, state);
#pragma unroll
  for (int slot = 0; slot < Rule::kSlots; ++slot) write_one(leaf.state[slot], index, state[slot]);
  if (leaf.param.out != nullptr) write_one(leaf.param, index, p + update);
  if (leaf.update.out != nullptr) write_one(leaf.update, index, update);
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocksFor<Rule>)
    dense_kernel(const __grid_constant__ DenseBatch batch) {
  const int index = batch.leaf_of(blockIdx.x);
  const PlainLeaf& leaf = batch.leaves[index];
  if (is_set(leaf.skip)) return;
  const Grouping grouping = batch.groupings[index];
  const int64_t start = (blockIdx.x - batch.first_chunk[index]) * kSpan;
  const float factor = leaf.scalars[0];
  const Rule rule = *reinterpret_cast<const Rule*>(leaf.scalars + 1);

  // Groups cover what they can; a leaf's last few elements go one at a time.
  const int64_t length = leaf.size - start < kSpan ? leaf.size - start : kSpan;
  const int64_t grouped = grouping == Grouping::kUnaligned ? 0 : length / kGroup * kGroup;
  if (int64_t{threadIdx.x} * kGroup < grouped) {
    step_group(rule, factor, leaf,
               group_in_span(start, length == kSpan ? grouping : Grouping::kAdjacent));
  }
#pragma unroll 1
  for (int64_t i = grouped + threadIdx.x; i < length; i += kThreads)
    step_one(rule, factor, leaf, start + i);
}

template <class... Rules>
auto kernels_of(RuleList<Rules...> /*rules*/) {
  return std::array<void (*)(DenseBatch), sizeof...(Rules)>{dense_kernel<Rules>...};
}

Placement place(const Leaf& leaf) {
  std::array<Stream, 3 + kMaxSlots> streams{leaf.gradient, leaf.param, leaf.update};
  std::copy_n(leaf.state, kMaxSlots, &streams[3]);
  return {pieces(leaf.size, kSpan), grouping_of(streams)};
}

}  // namespace

void enqueue_dense(cudaStream_t stream, int rule, std::vector<Leaf> leaves) {
  enqueue_fixed(stream, rule, leaves);
  std::vector<Leaf> plain;
  std::vector<Leaf> precise;
  for (const Leaf& leaf : leaves) (leaf.precise ? precise : plain).push_back(leaf);
  const auto kernel = kernels_of(DenseRules{}).at(rule);
  for_each_batch<DenseBatch>(
      plain, place, [&](const DenseBatch& batch) { launch(kernel, batch.chunks, stream, batch); });
  enqueue_precise(stream, rule, precise);
}

}  // namespace jk::cuda

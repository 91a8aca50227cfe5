// Gives each leaf in a usual format to that format's kernel.
#include <array>
#include <type_traits>

#include "fixed.cuh"
#include "kernels.h"

namespace jk::cuda {
namespace {

// Returns the rest of a leaf after its first `count` elements, which are whole tiles. If the leaf
// has scales, that rest must be a single tile.
Leaf after(Leaf leaf, int64_t count) {
  const auto advance = [](Stream& stream, int64_t elements) {
    const int64_t bytes = bytes_before(stream.dtype, elements, kTileWidth);
    if (stream.in != nullptr) stream.in = static_cast<const char*>(stream.in) + bytes;
    if (stream.out != nullptr) stream.out = static_cast<char*>(stream.out) + bytes;
  };
  for (Stream* stream : {&leaf.gradient, &leaf.param, &leaf.remainder}) advance(*stream, count);
  for (Stream& slot : leaf.state) advance(slot, count);
  for (Stream& scales : leaf.scales) advance(scales, count / kTileWidth);
  leaf.width = leaf.size -= count;
  leaf.first += static_cast<uint32_t>(count);
  return leaf;
}

bool is_aligned(const Leaf& leaf) {
  bool all = true;
  for (const Stream& stream : {leaf.gradient, leaf.param, leaf.remainder})
    all &= cuda::is_aligned(stream);
  for (const Stream& slot : leaf.state) all &= cuda::is_aligned(slot);
  return all;
}

template <class Rule, class Format>
void take(cudaStream_t stream, std::vector<Leaf>& leaves) {
  std::vector<Leaf> taken;
  std::vector<Leaf> left;
  for (const Leaf& leaf : leaves) {
    const int64_t whole = Format::fits(leaf, Rule::kSlots) && is_aligned(leaf)
                              ? leaf.size / kWarpTiles * kWarpTiles
                              : 0;
    if (whole > 0) taken.emplace_back(leaf).size = whole;
    if (whole < leaf.size) left.push_back(whole > 0 ? after(leaf, whole) : leaf);
  }
  launch_fixed<Rule, Format>(stream, taken, turns_for(taken));
  leaves = std::move(left);
}

template <class Rule>
void take_all(cudaStream_t stream, std::vector<Leaf>& leaves) {
  if constexpr (std::is_same_v<Rule, Average>) {
    take<Rule, Stochastic>(stream, leaves);
  } else if constexpr (kTrainsLargeModels<Rule> || Rule::kSlots < 2) {
    take<Rule, Float32>(stream, leaves);
    take<Rule, Bfloat16>(stream, leaves);
  }
  if constexpr (kTrainsLargeModels<Rule>) {
    take<Rule, Master>(stream, leaves);
    take<Rule, Stochastic>(stream, leaves);
    take<Rule, EightBit>(stream, leaves);
    take<Rule, FourBit>(stream, leaves);
  }
}

template <class... Rules>
auto takers_of(RuleList<Rules...> /*rules*/) {
  return std::array{take_all<Rules>...};
}

}  // namespace

void enqueue_fixed(cudaStream_t stream, int rule, std::vector<Leaf>& leaves) {
  void (*const take_for_rule)(cudaStream_t, std::vector<Leaf>&) = takers_of(DenseRules{}).at(rule);
  take_for_rule(stream, leaves);
}

}  // namespace jk::cuda

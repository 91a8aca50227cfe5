#include "offload/call.h"

#include "core/tile.h"

namespace jk::offload {
namespace {

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  auto value = attributes.get<T>(name);
  require(value.has_value(), "an attribute is missing, or has the wrong type");
  return *value;
}

Stream& stream_of(Leaf& leaf, int array) {
  if (array == kRemainder) return leaf.remainder;
  return is_scales(array) ? leaf.scales[array - kStoredSlots] : leaf.state[array];
}

// So that the kernels read no more than the layout has set aside.
void check_fit(const Leaf& leaf, const StoredLeaf& stored, int slots) {
  bool fits = slots <= kStoredSlots && leaf.size == stored.size && leaf.width == stored.width;
  for (int array = 0; array < kArrays; ++array) {
    const bool needed = array % kStoredSlots < slots && (leaf.scaled || !is_scales(array));
    fits = fits && (array == kRemainder || needed == stored.dtypes[array].has_value());
  }
  require(fits, "a leaf does not fit the layout");
}

// The window as a leaf of its own.
Leaf narrowed(Leaf leaf, const StoredLeaf& stored, const Window& window, char* blocks) {
  for (Stream* stream : {&leaf.gradient, &leaf.param, &leaf.update}) {
    const int64_t bytes = window.first * byte_width(stream->dtype);
    if (stream->in != nullptr) stream->in = static_cast<const char*>(stream->in) + bytes;
    if (stream->out != nullptr) stream->out = static_cast<char*>(stream->out) + bytes;
  }
  for (int array = 0; array < kArrays; ++array) {
    Stream& stream = stream_of(leaf, array);
    if (stored.dtypes[array]) stream.in = stream.out = blocks + window.offsets[array];
  }
  leaf.size = window.count;
  leaf.width = std::min(leaf.width, window.count);
  leaf.first = static_cast<uint32_t>(window.first);
  return leaf;
}

}  // namespace

Call decode_call(Cursor cursor, ffi::Dictionary attributes, bool scratch) {
  const auto directory = attribute<ffi::Span<const uint8_t>>(attributes, "directory");
  const auto layout = attribute<ffi::Span<const int64_t>>(attributes, "layout");
  const auto stored = attribute<ffi::Span<const int32_t>>(attributes, "stored");
  const auto rows = attribute<ffi::Span<const int32_t>>(attributes, "rows");
  const auto flags = attribute<ffi::Span<const int32_t>>(attributes, "flags");
  const auto salts = attribute<ffi::Span<const uint32_t>>(attributes, "salts");
  require(
      rows.size() == flags.size() && rows.size() == salts.size() && rows.size() == stored.size(),
      "`rows`, `flags`, `salts` and `stored` differ in length");
  const RuleShape rule = find_rule(attribute<std::string_view>(attributes, "rule"), DenseRules{});
  Call call{rule.number,
            {{directory.begin(), directory.end()},
             {layout.begin(), layout.size()},
             attribute<int64_t>(attributes, "budget")},
            attribute<uint64_t>(attributes, "place"),
            attribute<bool>(attributes, "writes"),
            attribute<uint64_t>(attributes, "first_leaf"),
            attribute<uint64_t>(attributes, "end_leaf"),
            {},
            nullptr,
            nullptr,
            nullptr,
            0,
            nullptr,
            rule.tapes};
  const std::vector<StoredLeaf>& stored_leaves = call.store.layout.leaves;
  require(call.first_leaf < call.end_leaf && call.end_leaf <= stored_leaves.size(),
          "the span of leaves does not fit the layout");
  call.leaves.resize(stored_leaves.size());

  cursor.scalars(rule);
  for (size_t i = 0; i < rows.size(); ++i) {
    const StoredLeaf& own = stored_leaves.at(stored[i]);
    std::vector<Dtype> dtypes;
    for (const std::optional<Dtype> dtype : own.dtypes) {
      if (dtype) dtypes.push_back(*dtype);
    }
    const Leaf& leaf = call.leaves[stored[i]] =
        cursor.dense_leaf({rows[i], flags[i], salts[i]}, &dtypes);
    check_fit(leaf, own, rule.slots);
  }

  call.skip = data_of<ffi::PRED>(cursor.operand(), 1);
  const ffi::AnyBuffer handle = cursor.operand();
  call.handle_words = handle.element_count();
  call.handle = data_of<ffi::U32>(handle, size_of(handle));
  call.new_handle = data_of<ffi::U32>(cursor.result(), size_of(handle));
  if (scratch) {
    call.scratch =
        reinterpret_cast<char*>(data_of<ffi::U8>(cursor.result(), buffer_bytes(call.store.budget)));
  }
  cursor.finish_operands();
  cursor.finish_results();
  return call;
}

void run(const Call& call, Handle& handle, Pool& pool, const StepPiece& step_piece) {
  std::vector<Leaf> leaves;
  const auto visit = [&](const Piece& piece) {
    leaves.clear();
    for (const Window& window : piece.windows) {
      const Leaf& leaf = call.leaves[window.leaf];
      if (leaf.size == 0) continue;
      leaves.push_back(narrowed(leaf, call.store.layout.leaves[window.leaf], window,
                                call.scratch != nullptr ? call.scratch : piece.blocks));
    }
    step_piece(piece, leaves);
  };
  call.store.stream(handle, pool.lease(call.store.budget),
                    {true, call.writes, kBuffers, visit, call.first_leaf, call.end_leaf});
  // The directory may have moved since `init`.
  if (call.end_leaf == call.leaves.size()) handle.set(Handle::kPlaceAt, call.place);
}

}  // namespace jk::offload

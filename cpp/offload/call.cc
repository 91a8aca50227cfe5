#include "offload/call.h"

#include <algorithm>
#include <cstdio>

#include "core/tile.h"
#include "ffi/operands.h"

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

// Checks that a leaf matches its entry in the layout, so that the kernels touch no more memory than
// the layout has set aside for it.
void check_fit(const Leaf& leaf, const StoredLeaf& stored, int slots) {
  const bool shares = leaf.sharing != Sharing::kNone;
  const bool has_stored_scales = leaf.scaled && !shares;
  bool fits = slots <= kStoredSlots && leaf.size == stored.size && leaf.width == stored.width &&
              shares == stored.has_whole_rows;
  for (int array = 0; array < kArrays; ++array) {
    const bool needed = array % kStoredSlots < slots && (has_stored_scales || !is_scales(array));
    fits = fits && (array == kRemainder || needed == stored.dtypes[array].has_value());
  }
  require(fits, "a leaf does not fit the layout");
}

void advance(Stream& stream, int64_t bytes) {
  if (stream.in != nullptr) stream.in = static_cast<const char*>(stream.in) + bytes;
  if (stream.out != nullptr) stream.out = static_cast<char*>(stream.out) + bytes;
}

// Returns a Leaf for just the elements [first, first + count) of the window, with its state in
// `blocks`. No cut may lie among those elements, except one that comes at the end of every row.
Leaf narrowed(Leaf leaf, const StoredLeaf& stored, const Window& window, char* blocks,
              int64_t first, int64_t count) {
  for (Stream* stream : {&leaf.gradient, &leaf.param, &leaf.update})
    advance(*stream, first * byte_width(stream->dtype));
  for (int array = 0; array < kArrays; ++array) {
    Stream& stream = stream_of(leaf, array);
    if (stored.dtypes[array]) {
      stream.in = stream.out =
          blocks + window.offsets[array] + stored.bytes(array, first - window.first);
    } else if (is_scales(array)) {
      advance(stream, first / leaf.width * 2 * blocks_in_row(leaf) * byte_width(Dtype::kFloat32));
    }
  }
  leaf.first = static_cast<uint32_t>(first);
  for (Cut& cut : leaf.cuts) {
    if (cut.run == 0) break;
    leaf.first += static_cast<uint32_t>(first / cut.run) * static_cast<uint32_t>(cut.gap);
    if (cut.run > leaf.width) cut = {};
  }
  leaf.size = count;
  leaf.width = std::min(leaf.width, count);
  return leaf;
}

// An element's noise depends on its index in the whole leaf, and that index jumps at each cut (see
// Cut). The kernels follow only a cut that comes at the end of every row. So the window is divided
// at the other cuts, and each part becomes a Leaf.
void append_parts(const Leaf& leaf, const StoredLeaf& stored, const Window& window, char* blocks,
                  std::vector<Leaf>& parts) {
  const auto is_between_rows = [&](const Cut& cut) { return cut.run > leaf.width; };
  const Cut* const cut = std::find_if(std::begin(leaf.cuts), std::end(leaf.cuts), is_between_rows);
  const int64_t run = cut != std::end(leaf.cuts) ? cut->run : leaf.size;
  const int64_t end = window.first + window.count;
  for (int64_t first = window.first; first < end;) {
    const int64_t next = std::min(end, (first / run + 1) * run);
    parts.push_back(narrowed(leaf, stored, window, blocks, first, next - first));
    first = next;
  }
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
  const bool is_sharded = attributes.contains("cuts");
  const auto cuts = is_sharded ? attribute<ffi::Span<const int64_t>>(attributes, "cuts")
                               : ffi::Span<const int64_t>{};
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
            rule.tapes,
            is_sharded};
  const std::vector<StoredLeaf>& stored_leaves = call.store.layout.leaves;
  require(call.first_leaf < call.end_leaf && call.end_leaf <= stored_leaves.size(),
          "the span of leaves does not fit the layout");
  call.leaves.resize(stored_leaves.size());

  cursor.scalars(rule);
  for (size_t i = 0; i < rows.size(); ++i) {
    const StoredLeaf& stored_leaf = stored_leaves.at(stored[i]);
    std::vector<Dtype> dtypes;
    for (const std::optional<Dtype> dtype : stored_leaf.dtypes) {
      if (dtype) dtypes.push_back(*dtype);
    }
    Leaf& leaf = call.leaves[stored[i]] = cursor.dense_leaf({rows[i], flags[i], salts[i]}, &dtypes);
    set_cuts(leaf, cuts, i, rows.size());
    check_fit(leaf, stored_leaf, rule.slots);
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

void run(const Call& call, Handle& handle, Pools& pools, const StepPiece& step_piece) {
  std::vector<Leaf> leaves;
  const auto visit = [&](const Piece& piece) {
    leaves.clear();
    for (const Window& window : piece.windows) {
      const Leaf& leaf = call.leaves[window.leaf];
      if (leaf.size == 0) continue;
      append_parts(leaf, call.store.layout.leaves[window.leaf], window,
                   call.scratch != nullptr ? call.scratch : piece.blocks, leaves);
    }
    step_piece(piece, leaves);
  };
  Store store = call.store;
  const uint32_t shard = call.is_sharded ? handle.words.at(handle.words.size() - 1) : 0;
  if (call.is_sharded) store.directory += std::to_string(shard);
  try {
    store.stream(handle, pools.of_shard(shard).lease(store.budget),
                 {true, call.writes, kBuffers, visit, call.first_leaf, call.end_leaf});
  } catch (const std::exception& error) {
    // The other devices may wait for this one in a collective, until XLA ends the process. Python
    // would then never see the error.
    if (call.is_sharded) std::fprintf(stderr, "jaxopt_kernels: %s\n", error.what());
    throw;
  }
  // The last call of a step puts the directory's id back in the handle. It takes the id from the
  // call's attributes, because the directory may have moved since `init`.
  if (call.end_leaf == call.leaves.size()) handle.set(Handle::kPlaceAt, call.place);
}

}  // namespace jk::offload

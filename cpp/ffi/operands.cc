#include "ffi/operands.h"

#include "ffi/cursor.h"

namespace jk {

void set_cuts(Leaf& leaf, ffi::Span<const int64_t> cuts, size_t index, size_t leaves) {
  if (cuts.size() == 0) return;
  require(cuts.size() == leaves * kMaxCuts * 2, "`cuts` has the wrong length");
  const int64_t* runs_and_gaps = &cuts[index * kMaxCuts * 2];
  for (Cut& cut : leaf.cuts) {
    cut = {runs_and_gaps[0], runs_and_gaps[1]};
    require(cut.run == 0 || (cut.run > 0 && leaf.size % cut.run == 0),
            "a cut does not divide its leaf");
    runs_and_gaps += 2;
  }
  if (!leaf.scaled && leaf.cuts[0].run > 0) leaf.width = leaf.cuts[0].run;
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

DenseCall decode_dense(Cursor cursor, std::string_view rule, ffi::Span<const int32_t> rows,
                       ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts,
                       ffi::Span<const int64_t> cuts) {
  const RuleShape shape = find_rule(rule, DenseRules{});
  require(rows.size() == flags.size() && rows.size() == salts.size(),
          "`rows`, `flags` and `salts` differ in length");
  cursor.scalars(shape);
  DenseCall call{shape.number, {}, shape.tapes};
  call.leaves.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    Leaf leaf = cursor.dense_leaf({rows[i], flags[i], salts[i]});
    set_cuts(leaf, cuts, i, rows.size());
    if (leaf.size > 0) call.leaves.push_back(leaf);
  }
  cursor.finish_operands();
  cursor.finish_results();
  return call;
}

void check_copy(const ffi::AnyBuffer& value, const ffi::AnyBuffer& copy) {
  require(value.size_bytes() == copy.size_bytes(), "a copy differs in size from its source");
}

FlaggedCall decode_norm(ffi::RemainingArgs operands) {
  FlaggedCall call{};
  call.leaves.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "an operand is not an array");
    if (i == 0 && buffer->element_type() == ffi::PRED) {
      call.flag = data_of<ffi::PRED>(*buffer, 1);
    } else if (const Values leaf{size_of(*buffer), input_stream(*buffer)}; leaf.size > 0) {
      call.leaves.push_back(leaf);
    }
  }
  return call;
}

FlaggedCall decode_clear(Cursor cursor, size_t leaves) {
  FlaggedCall call{data_of<ffi::PRED>(cursor.operand(), 1), {}};
  for (size_t i = 0; i < leaves; ++i) {
    const ffi::AnyBuffer leaf = cursor.operand();
    const ffi::AnyBuffer result = cursor.result();
    check_copy(leaf, result);
    cursor.start_as(leaf, result.untyped_data());
    const Stream stream{nullptr, result.untyped_data(), input_stream(leaf).dtype};
    if (size_of(leaf) > 0) call.leaves.push_back({size_of(leaf), stream});
  }
  cursor.finish_operands();
  return call;
}

}  // namespace jk

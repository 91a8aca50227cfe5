#include "core/operands.h"

#include "core/cursor.h"

namespace jk {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

DenseCall decode_dense(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view rule, ffi::Span<const int32_t> rows,
                       ffi::Span<const int32_t> flags, ffi::Span<const uint32_t> salts) {
  const RuleShape shape = find_rule(rule, DenseRules{});
  require(rows.size() == flags.size() && rows.size() == salts.size(),
          "`rows`, `flags` and `salts` differ in length");
  Cursor cursor(operands, results);
  cursor.scalars(shape);
  DenseCall call{shape.number, {}};
  call.leaves.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    const ffi::AnyBuffer gradient = cursor.operand();
    Leaf leaf = cursor.leaf({rows[i], flags[i], salts[i]}, 0, gradient);
    leaf.gradient = input_stream(gradient);
    if (leaf.size > 0) call.leaves.push_back(leaf);
  }
  cursor.finish_operands();
  cursor.finish_results();
  return call;
}

void check_copy(const ffi::AnyBuffer& value, const ffi::AnyBuffer& copy) {
  require(value.size_bytes() == copy.size_bytes(), "a copy differs in size from its source");
}

std::vector<NormLeaf> decode_norm(ffi::RemainingArgs operands) {
  std::vector<NormLeaf> leaves;
  leaves.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "an operand is not an array");
    const NormLeaf leaf{size_of(*buffer), input_stream(*buffer)};
    if (leaf.size > 0) leaves.push_back(leaf);
  }
  return leaves;
}

}  // namespace jk

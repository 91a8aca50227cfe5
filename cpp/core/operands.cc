#include "core/operands.h"

#include <array>
#include <string>

#include "core/rules.h"

namespace jk {
namespace {

// As in jaxopt_kernels/_xla/dense_step.py.
constexpr uint32_t kReadsParam = 1;
constexpr uint32_t kWritesParam = 2;
constexpr uint32_t kWritesUpdate = 4;

struct RuleShape {
  std::string_view name;
  int slots;
  int64_t scalars;
};

template <class... Rules>
constexpr std::array<RuleShape, sizeof...(Rules)> shapes_of(RuleList<Rules...> /*rules*/) {
  static_assert(((Rules::kSlots <= kMaxSlots) && ...));
  return {RuleShape{Rules::kName, Rules::kSlots, sizeof(Rules) / sizeof(float)}...};
}

constexpr auto kRuleShapes = shapes_of(DenseRules{});

int find_rule(std::string_view name) {
  for (size_t i = 0; i < kRuleShapes.size(); ++i) {
    if (kRuleShapes[i].name == name) return static_cast<int>(i);
  }
  throw std::invalid_argument("there is no rule named '" + std::string(name) + "'");
}

int64_t size_of(const ffi::AnyBuffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

Dtype dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Dtype::kFloat32;
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F16: return Dtype::kFloat16;
    default: throw std::invalid_argument("an array is not float32, bfloat16 or float16");
  }
}

Stream input_stream(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), nullptr, dtype_of(buffer)};
}

// Hands out a call's operands and results in order.
class Cursor {
 public:
  Cursor(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  ffi::AnyBuffer operand() {
    auto buffer = operands_.get<ffi::AnyBuffer>(next_operand_++);
    require(buffer.has_value(), "the call has too few operands");
    return *buffer;
  }

  ffi::AnyBuffer result() {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    require(buffer.has_value(), "the call has too few results");
    return **buffer;
  }

  Stream stream(int64_t size, bool reads, bool writes) {
    Stream stream{};
    if (reads) stream = input_stream(sized(operand(), size));
    if (writes) {
      const ffi::AnyBuffer buffer = sized(result(), size);
      require(!reads || dtype_of(buffer) == stream.dtype,
              "a result's dtype differs from its operand's");
      stream.out = buffer.untyped_data();
      stream.dtype = dtype_of(buffer);
    }
    return stream;
  }

  void finish() const {
    require(next_operand_ == operands_.size(), "the call has too many operands");
    require(next_result_ == results_.size(), "the call has too many results");
  }

 private:
  static ffi::AnyBuffer sized(ffi::AnyBuffer buffer, int64_t size) {
    require(size_of(buffer) == size, "the arrays of a leaf differ in size");
    return buffer;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t next_operand_ = 0;
  size_t next_result_ = 0;
};

}  // namespace

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

DenseCall decode_dense(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view rule, ffi::Span<const int32_t> rows,
                       ffi::Span<const int32_t> flags) {
  DenseCall call{find_rule(rule), {}};
  const RuleShape& shape = kRuleShapes[call.rule];
  require(rows.size() == flags.size(), "`rows` and `flags` differ in length");

  Cursor cursor(operands, results);
  const ffi::AnyBuffer table = cursor.operand();
  const int64_t columns = 1 + shape.scalars;
  require(table.element_type() == ffi::F32 && table.dimensions().size() == 2 &&
              table.dimensions()[1] == columns,
          "the table of scalars does not fit the rule");

  call.leaves.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] >= 0 && rows[i] < table.dimensions()[0],
            "a leaf's row is outside the table of scalars");
    const auto has = [bits = static_cast<uint32_t>(flags[i])](uint32_t flag) {
      return (bits & flag) != 0;
    };
    require(!has(~(kReadsParam | kWritesParam | kWritesUpdate)), "a leaf has an unknown flag");
    require(has(kReadsParam) || !has(kWritesParam),
            "a leaf writes a parameter that it does not read");

    const ffi::AnyBuffer gradient = cursor.operand();
    DenseLeaf leaf{};
    leaf.size = size_of(gradient);
    leaf.scalars = table.typed_data<float>() + rows[i] * columns;
    leaf.gradient = input_stream(gradient);
    leaf.param = cursor.stream(leaf.size, has(kReadsParam), has(kWritesParam));
    leaf.update = cursor.stream(leaf.size, false, has(kWritesUpdate));
    for (int slot = 0; slot < shape.slots; ++slot)
      leaf.state[slot] = cursor.stream(leaf.size, true, true);
    if (leaf.size > 0) call.leaves.push_back(leaf);
  }
  cursor.finish();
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

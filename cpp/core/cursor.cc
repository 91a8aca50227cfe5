#include "core/cursor.h"

namespace jk {
namespace {

// As in jaxopt_kernels/_xla/step.py.
constexpr uint32_t kReadsParam = 1;
constexpr uint32_t kWritesParam = 2;
constexpr uint32_t kWritesUpdate = 4;

Dtype dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Dtype::kFloat32;
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F16: return Dtype::kFloat16;
    default: throw std::invalid_argument("an array is not float32, bfloat16 or float16");
  }
}

ffi::AnyBuffer sized(ffi::AnyBuffer buffer, int64_t size) {
  require(size_of(buffer) == size, "the arrays of a leaf differ in size");
  return buffer;
}

}  // namespace

Stream input_stream(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), nullptr, dtype_of(buffer)};
}

ffi::AnyBuffer Cursor::operand() {
  auto buffer = operands_.get<ffi::AnyBuffer>(next_operand_++);
  require(buffer.has_value(), "the call has too few operands");
  return *buffer;
}

ffi::AnyBuffer Cursor::result() {
  auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
  require(buffer.has_value(), "the call has too few results");
  return **buffer;
}

void Cursor::scalars(const RuleShape& rule) {
  const ffi::AnyBuffer table = operand();
  require(table.element_type() == ffi::F32 && table.dimensions().size() == 2 &&
              table.dimensions()[1] == 1 + rule.scalars,
          "the table of scalars does not fit the rule");
  rule_ = rule;
  scalars_ = table.typed_data<float>();
  scalar_rows_ = table.dimensions()[0];
}

DenseLeaf Cursor::leaf(int32_t scalar_row, int32_t flags, int64_t size, int64_t rows) {
  require(scalar_row >= 0 && scalar_row < scalar_rows_,
          "a leaf's row is outside the table of scalars");
  const auto has = [bits = static_cast<uint32_t>(flags)](uint32_t flag) {
    return (bits & flag) != 0;
  };
  require(!has(~(kReadsParam | kWritesParam | kWritesUpdate)), "a leaf has an unknown flag");
  require(has(kReadsParam) || !has(kWritesParam),
          "a leaf writes a parameter that it does not read");

  DenseLeaf leaf{};
  leaf.size = size;
  leaf.scalars = scalars_ + scalar_row * (1 + rule_.scalars);
  leaf.param = stream(size, has(kReadsParam), has(kWritesParam));
  leaf.update = stream(size, false, has(kWritesUpdate));
  for (int slot = 0; slot < rule_.slots; ++slot) {
    leaf.state[slot] = stream(rule_.rowwise ? rows : size, true, true);
    require(!rule_.rowwise || leaf.state[slot].dtype == Dtype::kFloat32,
            "a row's accumulator is not float32");
  }
  return leaf;
}

Stream Cursor::stream(int64_t size, bool reads, bool writes) {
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

}  // namespace jk

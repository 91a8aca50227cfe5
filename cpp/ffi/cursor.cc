#include "ffi/cursor.h"

#include <optional>

#include "core/tile.h"

namespace jk {
namespace {

// As in jaxopt_kernels/_dense/step.py.
constexpr uint32_t kReadsParam = 1;
constexpr uint32_t kWritesParam = 2;
constexpr uint32_t kWritesUpdate = 4;
constexpr uint32_t kStochastic = 8;
constexpr uint32_t kTruncates = 16;
constexpr uint32_t kMaster = 32;
constexpr uint32_t kScaled = 64;
constexpr uint32_t kGuarded = 128;
constexpr uint32_t kFindsScales = 256;
constexpr uint32_t kTakesScales = 512;
constexpr uint32_t kAllFlags = 1023;

constexpr std::pair<ffi::DataType, Dtype> kDtypes[] = {
    {ffi::F32, Dtype::kFloat32}, {ffi::BF16, Dtype::kBfloat16}, {ffi::F16, Dtype::kFloat16},
    {ffi::S16, Dtype::kInt16},   {ffi::U16, Dtype::kUint16},    {ffi::S8, Dtype::kInt8},
    {ffi::U8, Dtype::kUint8},    {ffi::S32, Dtype::kInt4},      {ffi::U32, Dtype::kUint4},
};

constexpr uint32_t bit_of(Dtype dtype) { return 1U << static_cast<unsigned>(dtype); }

constexpr uint32_t set_of(std::initializer_list<Dtype> members) {
  uint32_t bits = 0;
  for (const Dtype member : members) bits |= bit_of(member);
  return bits;
}

constexpr DtypeSet kFloats{set_of({Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16}),
                           "an array is not float32, bfloat16 or float16"};
constexpr DtypeSet kFloat32{set_of({Dtype::kFloat32}), "an array is not float32"};
constexpr DtypeSet kCodes{
    set_of({Dtype::kFloat16, Dtype::kInt8, Dtype::kUint8, Dtype::kInt4, Dtype::kUint4}),
    "the codes are not float16, int8 or uint8, nor packed in int32 or uint32"};
constexpr DtypeSet kRemainders{set_of({Dtype::kFloat32, Dtype::kInt16, Dtype::kUint16}),
                               "a remainder is not float32, int16 or uint16"};

constexpr const char* kDtypeDiffers = "a result's dtype differs from its operand's";

Dtype checked(Dtype dtype, const DtypeSet& allowed) {
  require((allowed.members & bit_of(dtype)) != 0, allowed.problem);
  return dtype;
}

Dtype dtype_of(const ffi::AnyBuffer& buffer, const DtypeSet& allowed) {
  for (const auto& [theirs, ours] : kDtypes) {
    if (theirs == buffer.element_type()) return checked(ours, allowed);
  }
  throw std::invalid_argument(allowed.problem);
}

ffi::AnyBuffer sized(ffi::AnyBuffer buffer, int64_t size) {
  require(size_of(buffer) == size, "the arrays of a leaf differ in size");
  return buffer;
}

}  // namespace

Stream input_stream(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), nullptr, dtype_of(buffer, kFloats)};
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

ffi::AnyBuffer Cursor::last_result() {
  require(last_results_ < results_.size(), "the call has too few results");
  return **results_.get<ffi::AnyBuffer>(results_.size() - ++last_results_);
}

void Cursor::start_as(const ffi::AnyBuffer& operand, void* result) const {
  if (operand.untyped_data() != result && operand.size_bytes() > 0)
    copy_(result, operand.untyped_data(), operand.size_bytes());
}

void Cursor::scalars(const RuleShape& rule) {
  const ffi::AnyBuffer matrix = operand();
  require(matrix.element_type() == ffi::F32 && matrix.dimensions().size() == 2 &&
              matrix.dimensions()[1] == 1 + rule.scalars,
          "the matrix of scalars does not fit the rule");
  rule_ = rule;
  scalars_ = matrix.typed_data<float>();
  scalar_rows_ = matrix.dimensions()[0];
}

Leaf Cursor::leaf(LeafAttributes attributes, int64_t size, int64_t width, int64_t rows,
                  const std::vector<Dtype>* stored, int64_t rows_of_scales) {
  require(attributes.row >= 0 && attributes.row < scalar_rows_,
          "a leaf's row is outside the matrix of scalars");
  const auto has = [&](uint32_t flag) {
    return (static_cast<uint32_t>(attributes.flags) & flag) != 0;
  };
  require(!has(~kAllFlags), "a leaf has an unknown flag");
  require(has(kReadsParam) || !has(kWritesParam | kMaster),
          "a leaf writes a parameter that it does not read");

  Leaf leaf{};
  leaf.size = size;
  leaf.scalars = scalars_ + attributes.row * (1 + rule_.scalars);
  leaf.precise = has(kStochastic | kTruncates | kMaster | kScaled);
  leaf.scaled = has(kScaled);
  leaf.rounding = has(kStochastic)  ? Rounding::kStochastic
                  : has(kTruncates) ? Rounding::kTruncate
                                    : Rounding::kNearest;
  leaf.salt = attributes.salt;
  require(!leaf.scaled || (!rule_.rowwise && size > 0 && width > 0),
          "this leaf cannot have scales");
  leaf.width = leaf.scaled ? width : size;
  leaf.sharing = has(kFindsScales)   ? Sharing::kFindsScales
                 : has(kTakesScales) ? Sharing::kTakesScales
                                     : Sharing::kNone;
  const bool shares = leaf.sharing != Sharing::kNone;
  require(!shares || (leaf.scaled && (rows == 0 || rows_of_scales > 0)),
          "this leaf cannot share blocks");
  const int64_t scaled_rows = leaf.scaled ? size / width : 0;

  // Whether the kernel may leave some elements of its results unwritten.
  const bool partly = rows > 0 || has(kGuarded | kFindsScales);
  leaf.param = stream(leaf.size, kFloats, has(kReadsParam), has(kWritesParam), partly);
  leaf.update = stream(leaf.size, kFloats, false, has(kWritesUpdate), partly);
  if (has(kStochastic | kScaled)) leaf.key = data_of<ffi::U32>(operand(), shares ? 3 : 2);
  if (has(kGuarded)) leaf.skip = data_of<ffi::PRED>(operand(), 1);
  size_t arrays = 0;
  const auto state = [&](int64_t count, const DtypeSet& allowed) {
    if (stored == nullptr)
      return stream(count, allowed, true, writes_state_, partly, scaled_rows * words_in_row(leaf));
    require(arrays < stored->size(), "a leaf has too few stored arrays");
    return Stream{nullptr, nullptr, checked((*stored)[arrays++], allowed)};
  };
  for (int slot = 0; slot < rule_.slots; ++slot) {
    leaf.state[slot] =
        rule_.rowwise ? state(rows, kFloat32) : state(leaf.size, leaf.scaled ? kCodes : kFloats);
  }
  for (int slot = 0; slot < rule_.slots && leaf.scaled; ++slot) {
    const int64_t count = (shares && rows > 0 ? rows_of_scales : scaled_rows) * blocks_in_row(leaf);
    // Other devices need shared scales, so those are operands even if the codes are in files.
    leaf.scales[slot] =
        shares ? stream(2 * count, kFloat32, true, writes_state_, partly) : state(count, kFloat32);
  }
  if (has(kMaster)) leaf.remainder = state(leaf.size, kRemainders);
  require(stored == nullptr || arrays == stored->size(), "a leaf has too many stored arrays");
  if (rows > 0 && has(kWritesUpdate)) {
    const ffi::AnyBuffer zeros = sized(operand(), leaf.size);
    require(dtype_of(zeros, kFloats) == leaf.update.dtype, kDtypeDiffers);
    start_as(zeros, leaf.update.out);
  }
  return leaf;
}

Leaf Cursor::dense_leaf(LeafAttributes attributes, const std::vector<Dtype>* stored) {
  const ffi::AnyBuffer gradient = operand();
  const auto shape = gradient.dimensions();
  Leaf whole = leaf(attributes, size_of(gradient), shape.size() > 0 ? shape.back() : 0, 0, stored);
  whole.gradient = input_stream(gradient);
  if (rule_.tapes) {
    require(next_tape_ < rule_.tapes->size(), "a leaf has no tape");
    whole.tape = &(*rule_.tapes)[next_tape_++];
    require(!writes_state_ || whole.tape->result_count == 1 + rule_.slots,
            "a tape does not give an update and each slot");
  }
  return whole;
}

Stream Cursor::stream(int64_t size, const DtypeSet& allowed, bool reads, bool writes, bool partly,
                      int64_t words) {
  Stream stream{};
  std::optional<ffi::AnyBuffer> old;
  if (reads) {
    old = operand();
    stream = {old->untyped_data(), nullptr, dtype_of(*old, allowed)};
    if (is_packed(stream.dtype)) size = words;
    sized(*old, size);
  }
  if (writes) {
    const ffi::AnyBuffer buffer = sized(result(), size);
    require(!reads || dtype_of(buffer, allowed) == stream.dtype, kDtypeDiffers);
    stream = {stream.in, buffer.untyped_data(), dtype_of(buffer, allowed)};
    if (old && partly) {
      start_as(*old, stream.out);
      stream.in = stream.out;
    }
  }
  return stream;
}

}  // namespace jk

// Reads a custom call's operands and results in order, checking each.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <string>

#include "core/rules.h"
#include "ffi/operands.h"
#include "ffi/tapes.h"

namespace jk {

inline int64_t size_of(const ffi::AnyBuffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

inline int64_t checked_product(int64_t a, int64_t b) {
  int64_t result = 0;
  require(!__builtin_mul_overflow(a, b, &result), "a size is too large");
  return result;
}

Stream input_stream(const ffi::AnyBuffer& buffer);

// The data of an array that must have this dtype and size.
template <ffi::DataType kType>
ffi::NativeType<kType>* data_of(const ffi::AnyBuffer& buffer, int64_t size) {
  require(buffer.element_type() == kType, "an array has the wrong dtype");
  require(size_of(buffer) == size, "arrays that belong together differ in size");
  return static_cast<ffi::NativeType<kType>*>(buffer.untyped_data());
}

struct RuleShape {
  std::string_view name;
  int number;
  int slots;
  int64_t scalars;
  bool rowwise;
  Tapes tapes;  // One for each leaf, if the rule is not compiled.
};

template <class... Rules>
std::array<RuleShape, sizeof...(Rules)> shapes_of(RuleList<Rules...> /*rules*/) {
  static_assert(((Rules::kSlots <= kMaxSlots) && ...));
  int number = 0;
  return {RuleShape{Rules::kName, number++, Rules::kSlots, sizeof(Rules) / sizeof(float),
                    kIsRowwise<Rules>, nullptr}...};
}

// Looks a rule up by its name. The name may end in "/" and a number of slots, which chooses among
// the forms of one rule: "rmsprop/2" is Rmsprop<2>.
template <class List>
RuleShape find_rule(std::string_view name, List rules) {
  if (std::is_same_v<List, DenseRules> && name.substr(0, kTapePrefix.size()) == kTapePrefix) {
    const Tapes tapes = std::make_shared<std::vector<Tape>>(parse_tapes(name));
    // The kernel for tapes comes after the compiled rules'.
    const auto number = static_cast<int>(shapes_of(rules).size());
    return {"tape", number, tapes->front().slots, tapes->front().numbers, false, tapes};
  }
  for (const RuleShape& shape : shapes_of(rules)) {
    const std::string_view ending = name.substr(std::min(name.find('/'), name.size()));
    const bool form_fits = ending.empty() || (ending.size() == 2 && ending[1] == '0' + shape.slots);
    if (form_fits && name.substr(0, name.find('/')) == shape.name) return shape;
  }
  throw std::invalid_argument("there is no rule named '" + std::string(name) + "'");
}

struct DtypeSet {
  uint32_t members;  // A bit for each.
  const char* problem;
};

struct LeafAttributes {
  int32_t row;  // Which row of the call's scalars is this leaf's.
  int32_t flags;
  uint32_t salt;
};

using CopyBytes = std::function<void(void* to, const void* from, size_t bytes)>;

class Cursor {
 public:
  Cursor(ffi::RemainingArgs operands, ffi::RemainingRets results, CopyBytes copy = std::memmove)
      : operands_(operands), results_(results), copy_(std::move(copy)) {}

  ffi::AnyBuffer operand();
  ffi::AnyBuffer result();
  ffi::AnyBuffer last_result();  // Reads from the end.

  // Copies the operand to the result, unless they are one buffer. A kernel that leaves parts of a
  // result unwritten needs this. The two are usually aliased, but on a GPU XLA ignores the alias of
  // an operand that is a slice.
  void start_as(const ffi::AnyBuffer& operand, void* result) const;

  // Reads the matrix of scalars, which comes before any leaf.
  void scalars(const RuleShape& rule);

  // Reads the operands that follow a leaf's gradient. `width` is the leaf's last axis. `rows` is a
  // table's number of rows, and 0 for a dense leaf. A table that shares blocks with other devices
  // has scales for only `rows_of_scales` rows: one for each place (see WholeRows).
  Leaf leaf(LeafAttributes attributes, int64_t size, int64_t width, int64_t rows,
            const std::vector<Dtype>* stored = nullptr, int64_t rows_of_scales = 0);

  // Reads a whole dense leaf. If its state is in files and not among the operands, `stored` has the
  // dtypes of the state's arrays, and their streams are left null.
  Leaf dense_leaf(LeafAttributes attributes, const std::vector<Dtype>* stored = nullptr);

  // From here on, the leaves' state has no results, and their tapes give values to sum.
  void only_read() { writes_state_ = false; }

  void finish_operands() const {
    require(next_operand_ == operands_.size(), "the call has too many operands");
  }
  void finish_results() const {
    require(next_result_ + last_results_ == results_.size(), "the call has too many results");
  }

 private:
  // Takes an operand if `reads` and a result if `writes`. Each must have `size` elements, or
  // `words` if it holds packed codes. `partly` says that the kernel may not write all of the
  // result.
  Stream stream(int64_t size, const DtypeSet& allowed, bool reads, bool writes, bool partly,
                int64_t words = 0);

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  CopyBytes copy_;
  size_t next_operand_ = 0;
  size_t next_result_ = 0;
  size_t last_results_ = 0;
  size_t next_tape_ = 0;
  bool writes_state_ = true;
  RuleShape rule_{};
  const float* scalars_ = nullptr;
  int64_t scalar_rows_ = 0;
};

}  // namespace jk

#include "ffi/tapes.h"

#include <algorithm>
#include <charconv>

#include "ffi/operands.h"

namespace jk {
namespace {

class Numbers {
 public:
  explicit Numbers(std::string_view text) : text_(text) {}

  [[nodiscard]] bool done() const { return text_.empty(); }

  uint8_t next(int most = 255) {
    uint8_t number = 0;
    const auto [after, error] = std::from_chars(text_.data(), text_.data() + text_.size(), number);
    const char* end = text_.data() + text_.size();
    require(error == std::errc() && number <= most && (after == end || *after == ','),
            "a tape is malformed, or too large");
    text_.remove_prefix(after - text_.data() + (after == end ? 0 : 1));
    return number;
  }

 private:
  std::string_view text_;
};

Tape parse_tape(Numbers numbers) {
  Tape tape{};
  tape.slots = numbers.next(kMaxSlots);
  tape.numbers = numbers.next(kMaxNumbers);
  tape.result_count = numbers.next(kMaxResults);
  for (int i = 0; i < tape.result_count; ++i) tape.results[i] = numbers.next();
  const auto is_number = [&](int value) {
    return value >= kFirstNumber && value < kFirstNumber + tape.numbers;
  };
  const auto read = [&](uint8_t value) {
    const bool is_input = value < kFirstSlot + tape.slots;
    require(is_input || is_number(value) ||
                (value >= kFirstResult && value < kFirstResult + tape.length),
            "a tape reads a value that is not set");
    if (is_input) tape.inputs_read |= 1U << value;
    return value;
  };
  const auto factor = [&](uint8_t value) {
    require(value == kOne || is_number(value), "a tape's factor is no scalar");
    return value;
  };
  for (; !numbers.done(); ++tape.length) {
    require(tape.length < kMaxInstructions, "a tape is malformed, or too large");
    // The elements of a braced list are evaluated in order, so the numbers are read in order.
    tape.instructions[tape.length] = {
        static_cast<Operation>(numbers.next(static_cast<int>(Operation::kSqrt))),
        read(numbers.next()),
        factor(numbers.next()),
        read(numbers.next()),
        factor(numbers.next()),
        read(numbers.next())};
  }
  std::for_each(tape.results, tape.results + tape.result_count, read);
  return tape;
}

}  // namespace

std::vector<Tape> parse_tapes(std::string_view text) {
  std::vector<Tape> tapes;
  for (size_t start = kTapePrefix.size(); start <= text.size();) {
    const size_t end = std::min(text.find(';', start), text.size());
    const Tape& tape = tapes.emplace_back(parse_tape(Numbers(text.substr(start, end - start))));
    require(tape.slots == tapes[0].slots && tape.numbers == tapes[0].numbers,
            "the tapes of a call differ in their slots or scalars");
    start = end + 1;
  }
  require(!tapes.empty(), "a call has no tapes");
  return tapes;
}

}  // namespace jk

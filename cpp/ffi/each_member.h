// Runs another handler for each member of a batch, as `vmap` asks for.
//
// Every operand and result has the batch's axes first. The call has the other handler's attributes
// and two more: "~axes" is the number of batch axes, and "~handler" names the other handler.
// Attributes are sorted by name, so the "~" puts these two last, where they are easy to drop.
#pragma once

#include <atomic>
#include <functional>
#include <numeric>
#include <vector>

#include "ffi/handlers.h"
#include "ffi/operands.h"

namespace jk {

// One member's part of each buffer.
class MemberBuffers {
 public:
  MemberBuffers(void** buffers, int64_t count, int64_t axes, int64_t member, int64_t members) {
    parts_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      const auto* whole = static_cast<const XLA_FFI_Buffer*>(buffers[i]);
      XLA_FFI_Buffer& part = parts_.emplace_back(*whole);
      part.data =
          static_cast<char*>(whole->data) + ffi::AnyBuffer(whole).size_bytes() / members * member;
      part.rank -= axes;
      part.dims += axes;
      pointers_.push_back(&part);
    }
  }

  void** data() { return pointers_.data(); }

 private:
  std::vector<XLA_FFI_Buffer> parts_;
  std::vector<void*> pointers_;
};

struct Members {
  XLA_FFI_Handler* handler;
  int64_t axes;
  int64_t count;
};

inline Members decode_members(const XLA_FFI_CallFrame& frame) {
  const ffi::Dictionary attributes(&frame.attrs);
  const auto axes = attributes.get<int64_t>("~axes");
  const auto name = attributes.get<std::string_view>("~handler");
  require(axes.has_value() && name.has_value() && *axes > 0 && frame.args.size > 0,
          "a batched call lacks its axes, its handler or its operands");
  Members members{nullptr, *axes, -1};
  for (const NamedHandler& candidate : handlers()) {
    if (*name == candidate.name && *name != "each_member") members.handler = candidate.handler;
  }
  require(members.handler != nullptr, "a batched call names no handler");
  const auto check = [&](void** buffers, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(buffers[i]);
      require(buffer.rank >= *axes, "an array lacks the axes of its batch");
      const int64_t size =
          std::accumulate(buffer.dims, buffer.dims + *axes, int64_t{1}, std::multiplies{});
      require(members.count < 0 || members.count == size, "the arrays of a batch differ in size");
      members.count = size;
    }
  };
  check(frame.args.args, frame.args.size);
  check(frame.rets.rets, frame.rets.size);
  return members;
}

// for_each(count, task) runs task(0) to task(count - 1), in any order.
template <class ForEach>
XLA_FFI_Error* each_member(XLA_FFI_CallFrame* frame, ForEach for_each) {
  // XLA asks a handler for its traits by calling it with a frame that has no operands. This handler
  // has the traits of those that it runs, so it lets one of them answer.
  if (frame->extension_start != nullptr &&
      frame->extension_start->type == XLA_FFI_Extension_Metadata)
    return dense_handlers().front().handler(frame);
  std::atomic<XLA_FFI_Error*> failure{nullptr};
  const ffi::Error error = catching_errors([&] {
    const Members members = decode_members(*frame);
    for_each(members.count, [&](int64_t member) {
      if (failure != nullptr) return;
      MemberBuffers operands(frame->args.args, frame->args.size, members.axes, member,
                             members.count);
      MemberBuffers results(frame->rets.rets, frame->rets.size, members.axes, member,
                            members.count);
      XLA_FFI_CallFrame member_frame = *frame;
      member_frame.args.args = operands.data();
      member_frame.rets.rets = results.data();
      member_frame.attrs.size -= 2;
      if (XLA_FFI_Error* failed = members.handler(&member_frame)) failure = failed;
    });
  });
  return error.success() ? failure.load() : ffi::internal::CreateError(frame->api, error);
}

}  // namespace jk

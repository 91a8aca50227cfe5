// Calls the handlers as XLA does, through its C interface. The sanitizers cannot see into the real
// XLA: its buffers lie side by side in one arena, and its pool synchronizes in code without checks.
#pragma once

#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "ffi/handlers.h"
#include "xla/ffi/api/ffi.h"

struct XLA_FFI_Error {
  std::string message;
};

// The thread pool. A helper may start long after its call has returned, as in XLA.
struct XLA_FFI_ExecutionContext {
  explicit XLA_FFI_ExecutionContext(int64_t threads) : size(threads) {}
  ~XLA_FFI_ExecutionContext() {
    for (std::thread& helper : helpers) helper.join();
  }

  int64_t size;
  std::mutex scheduling;
  std::vector<std::thread> helpers;
};

namespace jk::testing {

namespace ffi = xla::ffi;

struct Buffer {
  ffi::DataType dtype;
  void* data;
  std::vector<int64_t> shape;
};

// A scalar, an array or a string, which owns its bytes.
struct Attribute {
  template <class T>
  Attribute(T value) : Attribute(XLA_FFI_AttrType_SCALAR, &value, 1) {}
  template <class T>
  Attribute(const std::vector<T>& values)
      : Attribute(XLA_FFI_AttrType_ARRAY, values.data(), values.size()) {}
  Attribute(const char* text)
      : kind(XLA_FFI_AttrType_STRING), size(std::strlen(text)), bytes(text) {}

  template <class T>
  Attribute(XLA_FFI_AttrType own, const T* values, size_t count)
      : kind(own),
        dtype(ffi::internal::NativeTypeToCApiDataType<T>()),
        size(count),
        bytes(reinterpret_cast<const char*>(values),
              reinterpret_cast<const char*>(values + count)) {}

  XLA_FFI_AttrType kind;
  XLA_FFI_DataType dtype = XLA_FFI_DataType_INVALID;
  size_t size;
  std::string bytes;
};

using Attributes = std::map<std::string, Attribute>;  // XLA sorts them by name too.

inline XLA_FFI_Api make_api() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](auto* args) { return new XLA_FFI_Error{args->message}; };
  api.XLA_FFI_ThreadPool_NumThreads = [](auto* args) -> XLA_FFI_Error* {
    *args->num_threads = args->ctx->size;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](auto* args) -> XLA_FFI_Error* {
    const std::lock_guard lock(args->ctx->scheduling);
    args->ctx->helpers.emplace_back(args->task, args->data);
    return nullptr;
  };
  return api;
}

// Throws std::runtime_error with the handler's message, if it fails.
inline void call(XLA_FFI_ExecutionContext& pool, const std::string& name,
                 std::vector<Buffer> operands, std::vector<Buffer> results,
                 Attributes attributes = {}) {
  static const XLA_FFI_Api api = make_api();
  std::list<XLA_FFI_Buffer> buffers;
  const auto pointers_to = [&](std::vector<Buffer>& owns) {
    std::vector<void*> pointers;
    for (Buffer& own : owns) {
      pointers.push_back(&buffers.emplace_back(XLA_FFI_Buffer{
          XLA_FFI_Buffer_STRUCT_SIZE, nullptr, static_cast<XLA_FFI_DataType>(own.dtype), own.data,
          static_cast<int64_t>(own.shape.size()), own.shape.data()}));
    }
    return pointers;
  };
  std::vector<void*> args = pointers_to(operands);
  std::vector<void*> rets = pointers_to(results);
  std::vector arg_kinds(args.size(), XLA_FFI_ArgType_BUFFER);
  std::vector ret_kinds(rets.size(), XLA_FFI_RetType_BUFFER);

  struct Views {
    XLA_FFI_ByteSpan name, text;
    XLA_FFI_Scalar scalar;
    XLA_FFI_Array array;
  };
  std::list<Views> views;
  std::vector<XLA_FFI_AttrType> kinds;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (auto& [key, own] : attributes) {
    char* data = own.bytes.data();
    Views& view = views.emplace_back(Views{{key.data(), key.size()},
                                           {data, own.size},
                                           {own.dtype, data},
                                           {own.dtype, own.size, data}});
    kinds.push_back(own.kind);
    names.push_back(&view.name);
    values.push_back(own.kind == XLA_FFI_AttrType_STRING   ? static_cast<void*>(&view.text)
                     : own.kind == XLA_FFI_AttrType_SCALAR ? static_cast<void*>(&view.scalar)
                                                           : &view.array);
  }

  const auto count = [](const auto& list) { return static_cast<int64_t>(list.size()); };
  XLA_FFI_CallFrame frame{
      XLA_FFI_CallFrame_STRUCT_SIZE,
      nullptr,
      &api,
      &pool,
      XLA_FFI_ExecutionStage_EXECUTE,
      {XLA_FFI_Args_STRUCT_SIZE, nullptr, count(args), arg_kinds.data(), args.data()},
      {XLA_FFI_Rets_STRUCT_SIZE, nullptr, count(rets), ret_kinds.data(), rets.data()},
      {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, count(values), kinds.data(), names.data(),
       values.data()},
      nullptr};
  for (const NamedHandler& own : handlers()) {
    if (name != own.name) continue;
    const std::unique_ptr<XLA_FFI_Error> error(own.handler(&frame));
    if (error) throw std::runtime_error(error->message);
    return;
  }
  throw std::logic_error("there is no handler named " + name);
}

}  // namespace jk::testing

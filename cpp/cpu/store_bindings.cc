// What Python does with a store outside a step: reserves it, and moves whole states in and out.
#include "cpu/store_bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "cpu/host_pool.h"
#include "ffi/operands.h"
#include "offload/copy.h"
#include "offload/file.h"
#include "offload/transfer.h"

namespace jk::offload {
namespace {

namespace nb = nanobind;

template <class Element>
using Vector = nb::ndarray<Element, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::vector<uint32_t> transfer_unlocked(const Store& store, std::vector<uint32_t> words,
                                        bool writes, const nb::callable& exchange) {
  const nb::gil_scoped_release unlocked;
  Handle handle{std::move(words)};
  transfer(store, handle, host_pool().lease(store.budget), writes,
           [&](size_t leaf, int array, char* memory, int64_t bytes) {
             const nb::gil_scoped_acquire locked;
             exchange(leaf, array, nb::steal(PyMemoryView_FromMemory(memory, bytes, PyBUF_WRITE)));
           });
  return handle.words;
}

void copy(const Vector<uint8_t>& to, const Vector<const uint8_t>& from) {
  require(to.size() == from.size(), "the arrays differ in size");
  copy_all({{reinterpret_cast<char*>(to.data()), reinterpret_cast<const char*>(from.data()),
             static_cast<int64_t>(to.size())}});
}

}  // namespace

void export_stores(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetObject(PyExc_OSError, nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
    }
  });
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Store>(module, "Store")
      .def("__init__",
           [](Store* store, const nb::bytes& directory, const std::vector<int64_t>& layout,
              int64_t budget) {
             new (store) Store{
                 {directory.c_str(), directory.size()}, {layout.data(), layout.size()}, budget};
           })
      .def("reserve", &Store::reserve, Unlocked())
      .def("transfer", transfer_unlocked);
  module.attr("COPY_BYTES_PER_THREAD") = kLeastBytesPerThread;
  module.def("copy", copy, nb::arg().noconvert(), nb::arg().noconvert(), Unlocked());
}

}  // namespace jk::offload

#include "ffi/module.h"

#include <cuda_runtime.h>
#include <nanobind/stl/vector.h>

#include "kernels.h"

namespace {

// As 1000 * major + 10 * minor, or 0 without a driver.
int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

// Of each visible GPU, as 10 * major + minor. Asking creates no context.
std::vector<int> compute_capabilities() {
  int count = 0;
  std::vector<int> capabilities;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return capabilities;
  for (int device = 0; device < count; ++device) {
    int major = 0;
    int minor = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess &&
        cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device) == cudaSuccess) {
      capabilities.push_back(10 * major + minor);
    }
  }
  return capabilities;
}

}  // namespace

NB_MODULE(_cuda, module) {
  jk::export_handlers(module);
  module.attr("TOOLKIT_VERSION") = CUDART_VERSION;
  module.attr("ARCHITECTURES") = JK_CUDA_ARCHITECTURES;
  module.def("driver_version", driver_version);
  module.def("compute_capabilities", compute_capabilities);
}

# Decides whether to build for CUDA. If so, sets JK_WITH_CUDA and adds the target cuda_kernels.
set(JAXOPT_KERNELS_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
string(TOUPPER "${JAXOPT_KERNELS_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "JAXOPT_KERNELS_CUDA must be AUTO, ON or OFF, but is '${JAXOPT_KERNELS_CUDA}'")
endif()

set(JK_WITH_CUDA OFF)
if(wanted STREQUAL "OFF")
  return()
endif()

set(JK_OLDEST_CAPABILITY 75)
set(CMAKE_CUDA_ARCHITECTURES ${JK_OLDEST_CAPABILITY}-virtual)
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
# 12.1 raised the limit on a kernel's arguments, which hold the leaves.
if(NOT CMAKE_CUDA_COMPILER OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  if(wanted STREQUAL "ON")
    message(FATAL_ERROR "JAXOPT_KERNELS_CUDA is ON, but no working nvcc 12.1 or later is on the PATH")
  endif()
  message(STATUS "No working nvcc 12.1 or later: building for the CPU alone")
  return()
endif()
set(JK_WITH_CUDA ON)
find_package(CUDAToolkit REQUIRED)

# One PTX, kept for future GPUs and assembled for each generation that the toolkit knows. Code for
# sm_X0 runs on every sm_XY.
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "sm_([89]|[1-9][0-9])0" generations "${known}")
list(TRANSFORM generations PREPEND "-gencode=arch=compute_${JK_OLDEST_CAPABILITY},code=")

add_library(cuda_kernels STATIC cuda/clear.cu cuda/dense.cu cuda/norm.cu cuda/precise.cu cuda/sparse.cu)
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(cuda_kernels PUBLIC options CUDA::cudart_static)
# No contraction, and subnormals flushed: the CPU kernels' arithmetic, bit for bit.
target_compile_options(cuda_kernels PRIVATE --fmad=false --ftz=true --threads=0
  -gencode=arch=compute_${JK_OLDEST_CAPABILITY},code=sm_${JK_OLDEST_CAPABILITY} ${generations}
  $<$<BOOL:${JAXOPT_KERNELS_WERROR}>:--Werror=all-warnings>)

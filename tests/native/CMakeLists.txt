cmake_minimum_required(VERSION 3.26...4.1)
project(native_checks LANGUAGES CXX)

include(../../cmake/Kernels.cmake)

add_executable(digest digest.cc)
target_link_libraries(digest PRIVATE cpu_kernels)

if(DEFINED JAXLIB_DIR)
  include(../../cmake/Handlers.cmake)
  add_executable(handlers handlers.cc)
  target_link_libraries(handlers PRIVATE cpu_handlers)
  # XLA's headers take most of each file's time, so they are compiled once for each library.
  set_target_properties(operands cpu_handlers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

option(CUDA_ON_HOST "Also run the CUDA kernels, on the host" OFF)
if(CUDA_ON_HOST)
  file(GLOB cuda_sources "${JK_ROOT}/cuda/*.cu")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  add_library(cuda_on_host STATIC ${cuda_sources} cuda_on_host/grid.cc)
  target_include_directories(cuda_on_host PUBLIC cuda_on_host)
  target_compile_options(cuda_on_host PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
  target_link_libraries(cuda_on_host PUBLIC options)

  target_link_libraries(digest PRIVATE cuda_on_host)
  target_compile_definitions(digest PRIVATE JK_CUDA_ON_HOST)
endif()

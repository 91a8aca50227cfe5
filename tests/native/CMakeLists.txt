cmake_minimum_required(VERSION 3.26...4.1)
project(native_checks LANGUAGES CXX)

include(../../cmake/Kernels.cmake)

add_executable(digest digest.cc)
target_link_libraries(digest PRIVATE cpu_kernels)

# They are slow to compile and to run, so only the sanitized build has them.
option(STAND_INS "Also run AVX-512's width on any CPU, and the CUDA kernels on the host" OFF)
if(STAND_INS)
  add_instruction_set(generic16 16 -Wno-psabi)

  file(GLOB cuda_sources "${JK_ROOT}/cuda/*.cu")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  add_library(cuda_on_host STATIC ${cuda_sources} cuda_on_host/grid.cc)
  target_include_directories(cuda_on_host PUBLIC cuda_on_host)
  target_compile_options(cuda_on_host PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
  target_link_libraries(cuda_on_host PUBLIC options)

  target_link_libraries(digest PRIVATE cuda_on_host)
  target_compile_definitions(digest PRIVATE JK_STAND_INS)
endif()

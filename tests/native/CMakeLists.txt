cmake_minimum_required(VERSION 3.26...4.1)
project(native_checks LANGUAGES CXX)

include(../../cmake/Kernels.cmake)

# AVX-512's width on any CPU.
add_instruction_set(generic16 16 -Wno-psabi)

add_executable(digest digest.cc)
target_link_libraries(digest PRIVATE cpu_kernels)

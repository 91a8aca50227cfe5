# The CPU kernels, which need neither Python nor XLA: the native checks build them too.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH JK_ROOT)

option(JAXOPT_KERNELS_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "jaxopt_kernels needs GCC or Clang, for their vector extensions")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move AVX code into functions that every CPU runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

add_library(options INTERFACE)
target_include_directories(options INTERFACE "${JK_ROOT}/cpp")
# Without contracted multiply-adds, every instruction set gives the same bits.
target_compile_options(options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra;-Wshadow>"
  # Only the part of a tile that is in use is set, which GCC cannot follow.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${JAXOPT_KERNELS_WERROR}>>:-Werror>")

add_library(cpu_kernels STATIC "${JK_ROOT}/cpp/dispatch.cc" "${JK_ROOT}/cpp/sort.cc")
target_link_libraries(cpu_kernels PUBLIC options)

# Compiles the kernels for one instruction set. Further arguments are compiler flags.
function(add_instruction_set name lanes)
  string(TOUPPER ${name} upper)
  add_library(kernels_${name} OBJECT "${JK_ROOT}/cpp/kernels.cc")
  target_link_libraries(kernels_${name} PRIVATE options)
  target_compile_definitions(kernels_${name} PRIVATE JK_TARGET=${name} JK_LANES=${lanes} JK_${upper})
  target_compile_options(kernels_${name} PRIVATE -fno-exceptions ${ARGN})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_instruction_set(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 8 -mavx2 -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx512 16 ${avx512_flags})
  add_instruction_set(avx512_bf16 16 ${avx512_flags} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon 4)
endif()

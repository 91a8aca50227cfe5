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

add_library(cpu_kernels STATIC "${JK_ROOT}/cpp/cpu/dispatch.cc" "${JK_ROOT}/cpp/cpu/sort.cc")
target_link_libraries(cpu_kernels PUBLIC options)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(vector_sets avx2 avx512 avx512_bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(vector_sets neon)
endif()
# The native checks build fewer. They may add generic16: AVX-512's width, on any CPU.
set(JK_VECTOR_SETS "${vector_sets}" CACHE STRING "The instruction sets to build, beside baseline")

# For each set: its floats in a vector, then its compiler flags.
set(baseline 4)
set(neon 4)
set(avx2 8 -mavx2 -mf16c -mfma)
set(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(avx512_bf16 ${avx512} -mavx512bf16)
set(generic16 16 -Wno-psabi)

foreach(name baseline ${JK_VECTOR_SETS})
  string(TOUPPER ${name} upper)
  set(flags ${${name}})
  list(POP_FRONT flags lanes)
  add_library(kernels_${name} OBJECT "${JK_ROOT}/cpp/cpu/kernels/kernels.cc")
  target_link_libraries(kernels_${name} PRIVATE options)
  target_compile_definitions(kernels_${name} PRIVATE JK_TARGET=${name} JK_LANES=${lanes} JK_${upper})
  target_compile_options(kernels_${name} PRIVATE -fno-exceptions ${flags})
  if(lanes EQUAL 16 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # A tile is eight of these vectors, and stays in registers if its loops are unrolled.
    target_compile_options(kernels_${name} PRIVATE --param=max-completely-peeled-insns=1500)
  endif()
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  target_compile_definitions(cpu_kernels PRIVATE JK_HAS_${upper})
endforeach()

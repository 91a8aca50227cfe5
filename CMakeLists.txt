cmake_minimum_required(VERSION 3.26...4.1)
# Before `project`, whose search for a compiler would fail first, and at length.
if(CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL "Windows")
  message(FATAL_ERROR "jaxopt_kernels does not build on Windows: use WSL, Linux or macOS")
endif()
project(jaxopt_kernels LANGUAGES CXX)

include(cmake/Kernels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib.version; print(jaxlib.version.__version__)")
find_package(nanobind CONFIG REQUIRED)

include(cmake/Handlers.cmake)

function(add_python_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_compile_definitions(${name} PRIVATE JK_JAXLIB_VERSION="${JAXLIB_VERSION}")
  target_link_libraries(${name} PRIVATE operands)
  install(TARGETS ${name} LIBRARY DESTINATION jaxopt_kernels)
endfunction()

add_python_module(_cpu cpp/cpu/module.cc cpp/cpu/store_bindings.cc)
target_link_libraries(_cpu PRIVATE cpu_handlers)

include(cmake/Cuda.cmake)
if(JK_WITH_CUDA)
  add_python_module(_cuda cuda/module.cc cuda/dense_handlers.cc cuda/sparse_handlers.cc
    cuda/offload_handlers.cc)
  target_link_libraries(_cuda PRIVATE cuda_kernels)
  target_compile_definitions(_cuda PRIVATE JK_CUDA_ARCHITECTURES="${JK_CUDA_ARCHITECTURES}")
endif()

# The custom calls, which need XLA's headers in JAXLIB_DIR but no Python: the native checks build
# them too.
find_package(Threads REQUIRED)

function(add_sources name kind folder)
  list(TRANSFORM ARGN PREPEND "${JK_ROOT}/cpp/${folder}/")
  add_library(${name} ${kind} ${ARGN})
endfunction()

# What the CPU's and CUDA's handlers share.
add_sources(operands STATIC . ffi/cursor.cc ffi/operands.cc ffi/sparse_operands.cc
  ffi/tapes.cc offload/call.cc
  offload/copy.cc offload/file.cc offload/generation.cc offload/layout.cc offload/store.cc
  offload/transfer.cc)
target_include_directories(operands SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_link_libraries(operands PUBLIC options Threads::Threads)

add_sources(cpu_handlers STATIC cpu dense_handlers.cc host_pool.cc offload_handlers.cc parallel.cc
  sparse_handlers.cc)
target_link_libraries(cpu_handlers PUBLIC operands cpu_kernels)

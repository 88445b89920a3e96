find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_library(ebbtide_torch SHARED
  # On the path of every op.
  captured_op.cpp cpu_device.cpp cpu_ledger.cpp holdings.cpp marks.cpp numeric_flags.cpp
  op_capture.cpp op_traits.cpp random_state.cpp recorded_op.cpp runtime_core.cpp saved_tensor.cpp
  session.cpp storage_buffer.cpp thread_state.cpp torch_internals.cpp
  # The rest.
  accelerator_device.cpp allocator_watch.cpp budget_message.cpp drivers.cpp managed_device.cpp
  op_forecast.cpp op_work.cpp profiled_transfer.cpp runtime.cpp save_interception.cpp settings.cpp
  sliced_op.cpp state_finder.cpp step_export.cpp trace/kernel_choices.cpp trace/shape_device.cpp
  trace/tracer.cpp trace/workspace.cpp trace/autocast_rules.cpp)
add_library(Ebbtide::torch ALIAS ebbtide_torch)
ebbtide_configure(ebbtide_torch)
ebbtide_optimize_as_one(ebbtide_torch)
target_include_directories(ebbtide_torch
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
         "$<BUILD_INTERFACE:${Ebbtide_SOURCE_DIR}/planner/include>"
         "$<BUILD_INTERFACE:${Ebbtide_SOURCE_DIR}/runtime/include>"
  PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(ebbtide_torch PUBLIC Ebbtide::libtorch PRIVATE ebbtide_runtime ebbtide_reports)
target_link_options(ebbtide_torch PRIVATE LINKER:--no-undefined)
set_target_properties(ebbtide_torch PROPERTIES OUTPUT_NAME ebbtide)

if(TARGET ebbtide_cuda)
  target_compile_definitions(ebbtide_torch PRIVATE EBBTIDE_HAS_CUDA)
  # The static runtime loads the driver only when it is first called, so the library also loads
  # where there is none. Its symbols stay hidden from the runtime that torch brings.
  target_link_libraries(ebbtide_torch PRIVATE ebbtide_cuda CUDA::cudart_static)
  target_link_options(ebbtide_torch PRIVATE
    LINKER:--exclude-libs,libcudart_static.a:libebbtide_cuda.a)
endif()

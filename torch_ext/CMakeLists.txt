find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_library(ebbtide_torch SHARED
  # On the path of every op.
  capture/captured_op.cpp device/cpu_device.cpp device/cpu_ledger.cpp step/holdings.cpp ops/marks.cpp replay/numeric_flags.cpp
  capture/op_capture.cpp ops/op_traits.cpp replay/random_state.cpp replay/recorded_op.cpp api/runtime_core.cpp capture/saved_tensor.cpp
  step/session.cpp device/storage_buffer.cpp step/thread_state.cpp support/torch_internals.cpp
  # The rest.
  device/accelerator_device.cpp device/allocator_watch.cpp step/budget_message.cpp device/drivers.cpp device/managed_device.cpp
  device/op_forecast.cpp ops/op_work.cpp device/profiled_transfer.cpp api/runtime.cpp capture/save_interception.cpp step/settings.cpp
  replay/sliced_op.cpp step/state_finder.cpp step/step_export.cpp trace/kernel_choices.cpp trace/shape_device.cpp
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

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(ebbtide_torch SHARED
  # These are on the path of every op, so they share the first unit of a unity build.
  capture/allocation_capture.cpp capture/captured_op.cpp capture/op_capture.cpp
  capture/saved_tensor.cpp device/cpu_device.cpp device/cpu_ledger.cpp device/storage_buffer.cpp
  ops/marks.cpp ops/op_traits.cpp ops/op_work.cpp replay/numeric_flags.cpp replay/recorded_op.cpp
  step/holdings.cpp step/session.cpp step/thread_state.cpp support/torch_internals.cpp
  # The rest.
  api/runtime.cpp api/runtime_core.cpp api/scope.cpp capture/capture_kernels.cpp
  capture/save_interception.cpp
  device/accelerator_checksummer.cpp device/cpu_checksummer.cpp ops/replay_table.cpp
  step/mismatch_message.cpp api/inspection.cpp api/transfer_trial.cpp
  device/accelerator_device.cpp device/allocator_watch.cpp device/drivers.cpp
  device/managed_device.cpp device/op_forecast.cpp device/profiled_transfer.cpp
  replay/random_state.cpp step/budget_message.cpp step/session_setup.cpp
  step/settings.cpp step/state_finder.cpp step/step_export.cpp support/host_language.cpp
  trace/autocast_rules.cpp trace/kernel_choices.cpp trace/shape_device.cpp trace/tracer.cpp
  trace/workspace.cpp
  device/allocator_rules.cpp device/cache_flusher.cpp device/convolution_runner.cpp
  device/library_workspace.cpp device/refusal_trap.cpp ops/workspace_table.cpp support/allocator_access.cpp
  device/absent_storage.cpp ops/separable_table.cpp step/held_tensors.cpp support/other_threads.cpp
  support/storage_guards.cpp device/exports.cpp
  capture/absent_tensors.cpp capture/chain_run.cpp capture/deferred_value.cpp
  capture/kernel_bypass.cpp capture/linked_chain.cpp capture/separable_op.cpp
  pieces/chain.cpp pieces/chain_ops.cpp pieces/find_rows.cpp pieces/picked_loss.cpp
  pieces/piece_trials.cpp pieces/row_op.cpp pieces/row_view.cpp pieces/sliced_op.cpp
  pieces/split_history.cpp pieces/piece_rows.cpp capture/retried_saves.cpp state/outside_use.cpp
  capture/list_call.cpp capture/paged_op.cpp capture/update_queue.cpp state/paged_storage.cpp
  state/state_homes.cpp state/state_pager.cpp state/state_trial.cpp state/use_order.cpp
  step/state_offload.cpp
  api/program_events.cpp capture/gathered_weights.cpp capture/part_calls.cpp capture/step_hold.cpp
  step/budget_advice.cpp step/holders.cpp support/calling_thread.cpp support/refusal.cpp
  api/housekeeping.cpp api/named_weights.cpp api/stats_text.cpp
  trace/meta_kernels.cpp trace/meta_redirect.cpp trace/meta_twins.cpp trace/module_tracer.cpp
  trace/shape_rules.cpp trace/trace.cpp)
# It takes long to compile, and seldom changes.
set_source_files_properties(capture/capture_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_library(Ebbtide::torch ALIAS ebbtide_torch)
ebbtide_configure(ebbtide_torch)
ebbtide_optimize_as_one(ebbtide_torch)
# The path of an op is bound by misses of the instruction cache, which -O3 makes worse.
target_compile_options(ebbtide_torch PRIVATE $<$<CONFIG:Release>:-O2>)
target_include_directories(ebbtide_torch
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
         "$<BUILD_INTERFACE:${Ebbtide_SOURCE_DIR}/planner/include>"
         "$<BUILD_INTERFACE:${Ebbtide_SOURCE_DIR}/runtime/include>"
  PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(ebbtide_torch PUBLIC Ebbtide::libtorch
  PRIVATE ebbtide_runtime ebbtide_reports "${XXHASH_LIBRARY}" ${CMAKE_DL_LIBS})
# Calls within the library then go straight to their targets.
target_link_options(ebbtide_torch PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)
set_target_properties(ebbtide_torch PROPERTIES OUTPUT_NAME ebbtide)

if(TARGET ebbtide_cuda)
  target_compile_definitions(ebbtide_torch PRIVATE EBBTIDE_HAS_CUDA)
  target_link_libraries(ebbtide_torch PRIVATE ebbtide_cuda)
  target_link_options(ebbtide_torch PRIVATE LINKER:--exclude-libs,libebbtide_cuda.a)
endif()

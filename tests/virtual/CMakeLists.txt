# Hidden, so that torch never takes the double for the real CUDA runtime.
add_library(virtual_machine OBJECT block_cache.cpp cuda_runtime_double.cpp machine.cpp race_detector.cpp)
ebbtide_configure(virtual_machine)
target_link_libraries(virtual_machine PUBLIC ebbtide_cuda Ebbtide::cuda_headers)
set_target_properties(virtual_machine PROPERTIES CXX_VISIBILITY_PRESET hidden)

if(TARGET ebbtide_torch)
  add_library(virtual_device MODULE
    controls.cpp nvtx_double.cpp torch_allocator.cpp torch_generator.cpp torch_kernels.cpp
    torch_libraries.cpp torch_rnn.cpp torch_streams.cpp)
  ebbtide_configure(virtual_device)
  ebbtide_optimize_as_one(virtual_device)
  target_link_libraries(virtual_device PRIVATE virtual_machine ebbtide_torch)
  # Its copy of cuda/ must bind to the double, not to the copy in libebbtide.so.
  target_link_options(virtual_device PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(virtual_device PROPERTIES CXX_VISIBILITY_PRESET hidden)
endif()

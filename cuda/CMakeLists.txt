ebbtide_add_layer(ebbtide_cuda cuda_transfer.cpp stall_clock.cpp)
# Whoever links this layer also links a CUDA runtime.
target_link_libraries(ebbtide_cuda PUBLIC ebbtide_runtime)
target_include_directories(ebbtide_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

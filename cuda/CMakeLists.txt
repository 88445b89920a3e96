ebbtide_add_layer(ebbtide_cuda cuda_transfer.cpp device_scope.cpp driver.cpp link_probe.cpp stall_clock.cpp)
# Whoever links this layer also links a CUDA runtime.
target_link_libraries(ebbtide_cuda PUBLIC ebbtide_runtime ${CMAKE_DL_LIBS})
target_include_directories(ebbtide_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

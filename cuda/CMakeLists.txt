ebbtide_add_layer(ebbtide_cuda cuda_transfer.cpp device_scope.cpp driver.cpp link_probe.cpp stall_clock.cpp)
target_link_libraries(ebbtide_cuda PUBLIC ebbtide_runtime ${CMAKE_DL_LIBS} PRIVATE Ebbtide::cuda_headers)

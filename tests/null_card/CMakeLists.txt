set(other_calls "${CMAKE_CURRENT_BINARY_DIR}/other_calls.cpp")
add_custom_command(OUTPUT "${other_calls}"
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/other_calls.py" "${torch_root}" "${other_calls}"
  DEPENDS other_calls.py "${EBBTIDE_TORCH_LIBRARY_DIR}/libtorch_cuda.so")

# It has the driver's file name, under which torch and Triton open it.
add_library(null_card SHARED
  address_space.cpp card.cpp cublas.cpp cudnn_graph.cpp cudnn_layers.cpp device.cpp kernels.cpp
  memory.cpp streams.cpp "${other_calls}")
ebbtide_configure(null_card)
target_link_libraries(null_card PUBLIC Ebbtide::cuda_headers PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(null_card SYSTEM PRIVATE "${cudnn_headers}")
set_target_properties(null_card PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
add_custom_command(TARGET null_card POST_BUILD
  COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 libnvidia-ml.so.1)

add_library(null_card_op_times MODULE op_times.cpp)
ebbtide_configure(null_card_op_times)
target_link_libraries(null_card_op_times PRIVATE null_card Ebbtide::libtorch)

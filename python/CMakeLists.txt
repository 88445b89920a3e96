# Uses the pybind11 that comes with torch, so that the two agree on what an exception is.
Python_add_library(_native MODULE WITH_SOABI
  allocator_bindings.cpp bindings.cpp check_bindings.cpp refusal_bindings.cpp report_bindings.cpp
  saved_tensor_bindings.cpp stats_bindings.cpp trace_bindings.cpp)
ebbtide_configure(_native)
ebbtide_optimize_as_one(_native)
target_link_libraries(_native PRIVATE
  ebbtide_torch ebbtide_command "${EBBTIDE_TORCH_LIBRARY_DIR}/libtorch_python.so")
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden)

include("${Ebbtide_SOURCE_DIR}/scripts/cmake/InstallPython.cmake")

find_package(GTest REQUIRED CONFIG)
find_package(TBB REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED CONFIG)
include(GoogleTest)

function(ebbtide_add_test target)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${target} ${test_SOURCES})
  ebbtide_configure(${target})
  # Tests take longer to compile than to run.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE ${test_LIBRARIES} GTest::gmock_main)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 600)
endfunction()

ebbtide_add_test(planner_tests
  SOURCES cpp/bytes_test.cpp cpp/plan_check_test.cpp cpp/planner_test.cpp
  LIBRARIES ebbtide_planner TBB::tbb)

# Their only threads are the planner's own, so TSan has nothing more to find in them.
if(NOT EBBTIDE_SANITIZE STREQUAL "thread")
  ebbtide_add_test(report_tests SOURCES cpp/files_test.cpp cpp/offline_test.cpp LIBRARIES ebbtide_reports)
  target_compile_definitions(report_tests PRIVATE
    EBBTIDE_FORMATS_DIR="${CMAKE_CURRENT_SOURCE_DIR}/formats")
endif()

ebbtide_add_test(runtime_tests
  SOURCES cpp/cpu_transfer_test.cpp cpp/engine_test.cpp cpp/host_test.cpp
          cpp/planning_ration_test.cpp cpp/step_phase_test.cpp cpp/verifier_test.cpp
          cpp/watch_mode_test.cpp
  LIBRARIES ebbtide_runtime)
# The sanitizers have their own operator new.
if(NOT EBBTIDE_SANITIZE)
  ebbtide_add_test(planned_step_tests SOURCES cpp/planned_step_test.cpp LIBRARIES ebbtide_runtime)
endif()

if(TARGET ebbtide_cuda)
  add_subdirectory(virtual)
  ebbtide_add_test(cuda_double_tests SOURCES cpp/cuda_double_test.cpp LIBRARIES virtual_machine)
endif()

# The runtime that torch loads: pip's, for CUDA 12 or 13.
find_file(cuda_runtime NAMES libcudart.so.12 libcudart.so.13 NO_CACHE
  NO_DEFAULT_PATH PATHS "${torch_packages}/nvidia/cuda_runtime/lib" "${torch_packages}/nvidia/cu13/lib")
if(TARGET ebbtide_cuda AND cuda_runtime)
  ebbtide_add_test(cuda_tests
    SOURCES cpp/cuda_transfer_test.cpp
    LIBRARIES ebbtide_cuda Ebbtide::cuda_headers "${cuda_runtime}")
endif()

# The null card needs the libraries that pip brings for CUDA 13.
set(cudnn_headers "${torch_packages}/nvidia/cudnn/include")
if(TARGET ebbtide_cuda AND EBBTIDE_PYTHON AND EXISTS "${cudnn_headers}/cudnn.h"
    AND EXISTS "${torch_packages}/nvidia/cu13/lib/libcublas.so.13")
  add_subdirectory(null_card)
endif()

if(TARGET ebbtide_torch)
  ebbtide_add_test(libtorch_tests SOURCES cpp/libtorch_test.cpp LIBRARIES Ebbtide::torch)
  ebbtide_add_test(libtorch_interface_tests
    SOURCES cpp/libtorch_holder_test.cpp cpp/libtorch_trace_test.cpp
    LIBRARIES Ebbtide::torch nlohmann_json::nlohmann_json)
  add_dependencies(libtorch_tests ebbtide_program)
  target_compile_definitions(libtorch_tests PRIVATE EBBTIDE_PROGRAM="$<TARGET_FILE:ebbtide_program>")
endif()

if(TARGET virtual_device)
  ebbtide_add_test(libtorch_virtual_tests
    SOURCES cpp/libtorch_virtual_test.cpp
    LIBRARIES Ebbtide::torch ${CMAKE_DL_LIBS})
  add_dependencies(libtorch_virtual_tests virtual_device)
  target_compile_definitions(libtorch_virtual_tests PRIVATE
    EBBTIDE_VIRTUAL_DEVICE="$<TARGET_FILE:virtual_device>")
endif()

# Settings that all of Ebbtide's targets share.

function(ebbtide_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  # Private headers are included by their path from the root, which names their layer.
  target_include_directories(${target} PRIVATE "${Ebbtide_SOURCE_DIR}")
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_EXTENSIONS OFF)
  if(EBBTIDE_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${EBBTIDE_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
    target_link_options(${target} PRIVATE -fsanitize=${EBBTIDE_SANITIZE})
  endif()
endfunction()

# Compiles many files at a time. Torch's headers are then read a few times, not once a file, and
# small functions on the path of every op are inlined.
function(ebbtide_optimize_as_one target)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition -fno-plt)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
  endif()
endfunction()

# A static library for one top-level folder. Its public headers are in its include/.
function(ebbtide_add_layer target)
  add_library(${target} STATIC ${ARGN})
  ebbtide_configure(${target})
  ebbtide_optimize_as_one(${target})
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/include")
    target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
  endif()
endfunction()

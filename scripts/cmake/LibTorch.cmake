# Defines Ebbtide::libtorch, from EBBTIDE_TORCH_ROOT, from Torch_DIR or CMAKE_PREFIX_PATH, from
# EBBTIDE_DEFAULT_TORCH_ROOT, or else from the torch that Python imports. It is installed too.
#
# Torch's own package file is not used: for a CUDA build of torch it demands a toolkit and enables
# the CUDA language, though Ebbtide needs only torch's device-generic interfaces.

set(EBBTIDE_TORCH_ROOT "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")

set(torch_root "${EBBTIDE_TORCH_ROOT}")
if(NOT torch_root AND NOT EBBTIDE_PYTHON)
  find_path(EBBTIDE_TORCH_PACKAGE_DIR TorchConfig.cmake
    HINTS "${Torch_DIR}" PATH_SUFFIXES share/cmake/Torch Torch)
  if(EBBTIDE_TORCH_PACKAGE_DIR)
    get_filename_component(torch_root "${EBBTIDE_TORCH_PACKAGE_DIR}/../../.." ABSOLUTE)
  endif()
endif()
if(NOT torch_root AND EXISTS "${EBBTIDE_DEFAULT_TORCH_ROOT}")
  set(torch_root "${EBBTIDE_DEFAULT_TORCH_ROOT}")
endif()
if(NOT torch_root)
  find_package(Python 3.10 COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
    OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT EXISTS "${torch_root}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "Ebbtide: no LibTorch was found. Run `pip install torch` first, or set "
                      "EBBTIDE_TORCH_ROOT to an unpacked LibTorch.")
endif()

file(STRINGS "${torch_root}/include/torch/headeronly/version.h" torch_version_lines
  REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" EBBTIDE_TORCH_VERSION "${torch_version_lines}")
list(JOIN EBBTIDE_TORCH_VERSION "." EBBTIDE_TORCH_VERSION)
if(EBBTIDE_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Ebbtide needs torch 2.11 or later, but ${torch_root} is ${EBBTIDE_TORCH_VERSION}.")
endif()
if(EBBTIDE_REQUIRED_TORCH_VERSION AND NOT EBBTIDE_TORCH_VERSION VERSION_EQUAL EBBTIDE_REQUIRED_TORCH_VERSION)
  message(FATAL_ERROR "Ebbtide was built for torch ${EBBTIDE_REQUIRED_TORCH_VERSION}, but ${torch_root} is "
                      "${EBBTIDE_TORCH_VERSION}. Build it again, or set EBBTIDE_TORCH_ROOT.")
endif()
message(STATUS "Ebbtide: using torch ${EBBTIDE_TORCH_VERSION} in ${torch_root}")

set(EBBTIDE_TORCH_LIBRARY_DIR "${torch_root}/lib")
if(TARGET Ebbtide::libtorch)
  return()
endif()
add_library(Ebbtide::libtorch INTERFACE IMPORTED GLOBAL)
target_include_directories(Ebbtide::libtorch INTERFACE
  "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
target_link_libraries(Ebbtide::libtorch INTERFACE
  "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so")
# Nothing refers to libtorch by name, but it is what loads torch's CUDA kernels.
target_link_options(Ebbtide::libtorch INTERFACE
  "LINKER:--push-state,--no-as-needed,${torch_root}/lib/libtorch.so,--pop-state")

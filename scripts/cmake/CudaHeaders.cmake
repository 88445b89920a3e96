# Defines Ebbtide::cuda_headers, if they are found. Offload needs only headers, since it calls the
# CUDA runtime that torch has loaded. Those from pip come first, and then a toolkit's.

set(package_folders "")
if(EBBTIDE_PYTHON)
  # pip's isolated builds have their requirements on this path.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';')"
    OUTPUT_VARIABLE package_folders OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
cmake_path(GET torch_root PARENT_PATH torch_packages)

set(header_folders "")
foreach(header IN ITEMS cuda_runtime_api.h crt/host_defines.h nvtx3/nvToolsExt.h)
  unset(header_folder)
  # Not cached, because an isolated build's folders do not last.
  find_path(header_folder "${header}" NO_CACHE
    HINTS ${package_folders} "${torch_packages}"
    PATHS ${CUDAToolkit_ROOT} ENV CUDA_HOME /usr/local/cuda
    PATH_SUFFIXES nvidia/cu13/include include)
  if(header_folder)
    list(APPEND header_folders "${header_folder}")
  elseif(EXISTS "${EBBTIDE_TORCH_LIBRARY_DIR}/libtorch_cuda.so")
    message(FATAL_ERROR
      "Ebbtide: this torch uses CUDA, but ${header} was not found, and offload needs it. Run "
      "`pip install nvidia-cuda-runtime nvidia-cuda-crt nvidia-nvtx` in torch's environment, or set "
      "CUDAToolkit_ROOT.")
  else()
    message(STATUS "Ebbtide: this torch has no CUDA, and ${header} was not found, so CUDA offload is not built")
    return()
  endif()
endforeach()

list(REMOVE_DUPLICATES header_folders)
message(STATUS "Ebbtide: CUDA offload is built with the headers in ${header_folders}")
add_library(Ebbtide::cuda_headers INTERFACE IMPORTED)
target_include_directories(Ebbtide::cuda_headers INTERFACE ${header_folders})

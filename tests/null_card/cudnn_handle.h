#pragma once

#include <cudnn.h>

#include "tests/null_card/card.h"

namespace ebbtide::null_card {

struct CudnnHandle {
  cudaStream_t stream = nullptr;
};

inline std::size_t element_bytes(cudnnDataType_t type) {
  if (type == CUDNN_DATA_DOUBLE) return 8;
  return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 ? 2 : 4;
}

}  // namespace ebbtide::null_card

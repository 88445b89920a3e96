// Matrix products. cuBLAS's own headers need those of its device code, so the calls are declared
// here, up to the last argument that is read.
#include <library_types.h>

#include <cstdint>

#include "tests/null_card/kernels.h"

namespace ebbtide::null_card {
namespace {

constexpr int kSuccess = 0;

struct BlasHandle {
  cudaStream_t stream = nullptr;
};

struct Matrix {
  cudaDataType type;
  std::size_t rows;
  std::size_t columns;
  std::size_t batch = 1;
};

/// `a` and `b` are multiplied into `result`, over this many terms.
int multiply(cudaStream_t stream, const void* a, const void* b, const void* result,
             const Matrix& shape, std::size_t terms) {
  const bool is_half = shape.type != CUDA_R_32F;
  const std::size_t bytes = (is_half ? 2 : 4) * shape.batch;
  const std::array<Operand, 3> operands{{{a, bytes * shape.rows * terms},
                                         {b, bytes * terms * shape.columns},
                                         {result, bytes * shape.rows * shape.columns}}};
  run_product(stream, 2.0 * shape.batch * shape.rows * shape.columns * terms, is_half, operands);
  return kSuccess;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) {
  create<BlasHandle>(handle);
  return kSuccess;
}

int cublasSetStream_v2(void* handle, cudaStream_t stream) {
  as<BlasHandle>(handle).stream = stream;
  return kSuccess;
}

int cublasGemmStridedBatchedEx(void* handle, int, int, unsigned m, unsigned n, unsigned k,
                               const void*, const void* a, cudaDataType type, int, long long,
                               const void* b, cudaDataType, int, long long, const void*,
                               void* result, cudaDataType, int, long long, unsigned batch) {
  return multiply(as<BlasHandle>(handle).stream, a, b, result, {type, m, n, batch}, k);
}

int cublasGemmEx(void* handle, int, int, unsigned m, unsigned n, unsigned k, const void*,
                 const void* a, cudaDataType type, int, const void* b, cudaDataType, int,
                 const void*, void* result) {
  return multiply(as<BlasHandle>(handle).stream, a, b, result, {type, m, n}, k);
}

int cublasSgemmStridedBatched(void* handle, int, int, unsigned m, unsigned n, unsigned k,
                              const void*, const void* a, int, long long, const void* b, int,
                              long long, const void*, void* result, int, long long,
                              unsigned batch) {
  return multiply(as<BlasHandle>(handle).stream, a, b, result, {CUDA_R_32F, m, n, batch}, k);
}

int cublasSgemm_v2(void* handle, int, int, unsigned m, unsigned n, unsigned k, const void*,
                   const void* a, int, const void* b, int, const void*, void* result) {
  return multiply(as<BlasHandle>(handle).stream, a, b, result, {CUDA_R_32F, m, n}, k);
}

int cublasLtMatrixLayoutCreate(void** layout, cudaDataType type, std::uint64_t rows,
                               std::uint64_t columns) {
  create(layout, Matrix{type, rows, columns});
  return kSuccess;
}

int cublasLtMatrixLayoutSetAttribute(void* layout, int name, const void* value) {
  constexpr int kBatchCount = 5;
  if (name == kBatchCount) as<Matrix>(layout).batch = as<std::int32_t>(value);
  return kSuccess;
}

int cublasLtMatrixLayoutDestroy(void* layout) {
  destroy<Matrix>(layout);
  return kSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found_count) {
  *found_count = 1;
  return kSuccess;
}

int cublasLtMatmul(void*, void*, const void*, const void* a, void* a_layout, const void* b, void*,
                   const void*, const void*, void*, void* result, void* result_layout, const void*,
                   void*, std::size_t, cudaStream_t stream) {
  const Matrix& first = as<Matrix>(a_layout);
  Matrix shape = as<Matrix>(result_layout);
  shape.type = first.type;
  return multiply(stream, a, b, result, shape, first.rows * first.columns / shape.rows);
}

}  // extern "C"

}  // namespace ebbtide::null_card

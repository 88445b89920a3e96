#include "tests/cpp/cuda_runtime_double.h"

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

using ebbtide::cuda::runtime_double;

ebbtide::cuda::RuntimeDouble& ebbtide::cuda::runtime_double() {
  static RuntimeDouble state;
  return state;
}

namespace {

template <typename Handle>
cudaError_t acquire(Handle* handle, std::size_t size = 1) {
  ++runtime_double().live_handles;
  *handle = static_cast<Handle>(std::malloc(size));
  return cudaSuccess;
}

cudaError_t release(void* handle) {
  --runtime_double().live_handles;
  std::free(handle);
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
// clang-format off
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "injected failure"; }
cudaError_t cudaGetDevice(int* device) { *device = 0; return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaErrorInvalidDevice; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return acquire(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return release(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return acquire(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return release(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { *ms = 1; return cudaSuccess; }
cudaError_t cudaMalloc(void** data, std::size_t size) { return acquire(data, size); }
cudaError_t cudaFree(void* data) { return release(data); }
cudaError_t cudaFreeHost(void* data) { return release(data); }
// clang-format on

cudaError_t cudaHostAlloc(void** data, std::size_t size, unsigned) {
  return runtime_double().can_pin ? acquire(data, size) : cudaErrorMemoryAllocation;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind,
                            cudaStream_t) {
  if (!runtime_double().can_copy) return cudaErrorUnknown;
  std::memcpy(to, from, size);
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

#include "cuda/driver.h"

#include <nvtx3/nvToolsExt.h>

#include "cuda/cuda_transfer.h"
#include "cuda/device_scope.h"
#include "cuda/handles.h"

namespace ebbtide::cuda {
namespace {

bool is_capturing(void* native_stream) {
  // The legacy default stream cannot capture, and asking it would spoil another stream's capture.
  if (native_stream == nullptr) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(static_cast<cudaStream_t>(native_stream), &status) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
  return status != cudaStreamCaptureStatusNone;
}

/// 0 if the device cannot tell.
int attribute_of(int device, cudaDeviceAttr name) {
  int value = 0;
  if (cudaDeviceGetAttribute(&value, name, device) == cudaSuccess) return value;
  static_cast<void>(cudaGetLastError());
  return 0;
}

int resident_blocks(int device, int block_threads) {
  return attribute_of(device, cudaDevAttrMultiProcessorCount) *
         (attribute_of(device, cudaDevAttrMaxThreadsPerMultiProcessor) / block_threads);
}

}  // namespace

bool is_runtime_loaded() {
  return &cudaMemcpyAsync != nullptr;
}

const runtime::Driver& driver() {
  static constexpr runtime::Driver kDriver{
      .make_transfer = &make_cuda_transfer,
      .is_capturing = &is_capturing,
      .ignore_captures = [] { return exchange_capture_mode(cudaStreamCaptureModeRelaxed); },
      .heed_captures = [](int earlier_mode) { exchange_capture_mode(earlier_mode); },
      .push_range = [](const char* name) { nvtxRangePushA(name); },
      .pop_range = [] { nvtxRangePop(); },
      .resident_blocks = &resident_blocks};
  return kDriver;
}

}  // namespace ebbtide::cuda

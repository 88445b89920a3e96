#include "cuda/device_scope.h"

#include <cuda.h>

#include "cuda/handles.h"

namespace ebbtide::cuda {
namespace {

/// Linking the driver would keep the library from loading where there is none.
template <typename Function>
Function* find_in_driver(const char* name) {
  void* function = nullptr;
  constexpr unsigned kVersion = 12000;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault, nullptr),
        "cudaGetDriverEntryPointByVersion");
  if (function == nullptr) throw std::runtime_error(std::string("the driver has no ") + name);
  return reinterpret_cast<Function*>(function);
}

struct ContextCalls {
  decltype(&cuCtxGetCurrent) get = find_in_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = find_in_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_mode =
      find_in_driver<decltype(cuThreadExchangeStreamCaptureMode)>(
          "cuThreadExchangeStreamCaptureMode");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

}  // namespace

int exchange_capture_mode(int mode) noexcept {
  auto exchanged = static_cast<CUstreamCaptureMode>(mode);
  try {
    if (context_calls().exchange_mode(&exchanged) == CUDA_SUCCESS) return exchanged;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing can be capturing.
  }
  return CU_STREAM_CAPTURE_MODE_GLOBAL;
}

DeviceScope::DeviceScope(int device) {
  // It fails only before the driver's first use, when there is no context either.
  if (context_calls().get(&previous_) != CUDA_SUCCESS) previous_ = nullptr;
  check(cudaSetDevice(device), "cudaSetDevice");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has looked the calls up.
DeviceScope::~DeviceScope() {
  // It fails only once the driver has shut down.
  static_cast<void>(context_calls().set(previous_));
}

}  // namespace ebbtide::cuda

// What the runtime, the driver and NVML say of the card, and what /proc says of the host.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>
#include <utility>

#include "tests/null_card/card.h"

namespace ebbtide::null_card {
namespace {

const cudaDeviceProp& properties() {
  static const cudaDeviceProp all = [] {
    cudaDeviceProp card{.name = "Null card"};
    card.major = 8;
    card.minor = 9;
    card.totalGlobalMem = settings().total_bytes;
    card.multiProcessorCount = settings().multiprocessors;
    card.maxThreadsPerMultiProcessor = settings().threads_per_multiprocessor;
    card.asyncEngineCount = settings().copy_engines;
    card.warpSize = 32;
    card.maxBlocksPerMultiProcessor = 24;
    card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
    card.maxThreadsDim[2] = 64;
    card.maxGridSize[0] = INT32_MAX;
    card.maxGridSize[1] = card.maxGridSize[2] = 65535;
    card.sharedMemPerBlock = 48 << 10;
    card.sharedMemPerBlockOptin = 99 << 10;
    card.sharedMemPerMultiprocessor = 100 << 10;
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.l2CacheSize = 24 << 20;
    card.unifiedAddressing = card.canMapHostMemory = 1;
    return card;
  }();
  return all;
}

/// The driver numbers its attributes as the runtime does.
int attribute(int name) {
  const cudaDeviceProp& card = properties();
  const std::map<int, std::size_t> values{
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrAsyncEngineCount, card.asyncEngineCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor}};
  return values.contains(name) ? values.at(name) : 0;
}

int succeed() {
  return 0;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : last_error() = cudaErrorInvalidDevice;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error(), cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int /*device*/) {
  *found = properties();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int /*device*/) {
  *value = attribute(name);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice /*device*/) {
  *value = attribute(name);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&succeed);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

/// NVIDIA's libraries ask for the driver's private calls here. NVRTC works without them.
CUresult cuGetExportTable(const void** table, const CUuuid* /*name*/) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "the null card has refused this call";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static char only_context = 0;
  *context = reinterpret_cast<CUcontext>(&only_context);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count, void* /*processes*/) {
  *count = 0;
  return 0;
}

/// Pinned blocks take no RAM here, so a C or C++ reader of /proc/meminfo can be shown another host,
/// less what is pinned.
FILE* fopen64(const char* path, const char* mode) {
  static const auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  if (std::string_view(path) != "/proc/meminfo" || settings().host_bytes == 0) {
    return real(path, mode);
  }
  constexpr double kAvailableShare = 0.9;
  const double available_bytes = kAvailableShare * settings().host_bytes - Call(0)->pinned_bytes;
  FILE* text = std::tmpfile();
  std::fprintf(text, "MemTotal: %.0f kB\nMemAvailable: %.0f kB\n", settings().host_bytes / 1024,
               std::max(available_bytes, 0.0) / 1024);
  std::fseek(text, 0, SEEK_SET);
  return text;
}

}  // extern "C"

}  // namespace ebbtide::null_card

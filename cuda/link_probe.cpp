#include "cuda/link_probe.h"

#include <algorithm>

namespace ebbtide::cuda {
namespace {

// PCIe 3.0 x16.
constexpr double kUsualBytesPerSecond = 12e9;
constexpr std::size_t kProbeBytes = 8 << 20;

}  // namespace

double measure_bytes_per_second(cudaStream_t lane) {
  void* host = nullptr;
  void* device = nullptr;
  const bool has_host = cudaHostAlloc(&host, kProbeBytes, cudaHostAllocDefault) == cudaSuccess;
  const PinnedMemory host_probe(has_host ? host : nullptr);
  if (!has_host || cudaMalloc(&device, kProbeBytes) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return kUsualBytesPerSecond;
  }
  const DeviceMemory device_probe(device);
  const Event start = make_event(cudaEventDefault);
  const Event end = make_event(cudaEventDefault);
  const auto time_copy = [&](void* to, const void* from, cudaMemcpyKind kind) {
    double seconds = 0;
    // The first round warms up.
    for (int round = 0; round < 2; ++round) {
      record(start, lane);
      check(cudaMemcpyAsync(to, from, kProbeBytes, kind, lane), "cudaMemcpyAsync");
      record(end, lane);
      seconds = seconds_between(start, end);
    }
    return seconds;
  };
  const double in_seconds = time_copy(device, host, cudaMemcpyHostToDevice);
  const double seconds = std::max(in_seconds, time_copy(host, device, cudaMemcpyDeviceToHost));
  return seconds > 0 ? kProbeBytes / seconds : kUsualBytesPerSecond;
}

}  // namespace ebbtide::cuda

#pragma once

#include "cuda/cuda_transfer.h"
#include "cuda/device_scope.h"
#include "cuda/handles.h"
#include "tests/cpp/transfer_contract.h"

namespace ebbtide::runtime {

/// The transfer contract's fixture for whichever CUDA runtime is linked.
struct CudaMemory : DeviceAccess {
  static bool available() {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  }

  std::unique_ptr<TransferBackend> make() {
    auto backend = cuda::make_cuda_transfer(
        device, std::nullopt, [this](const std::string& text) { warnings.push_back(text); });
    backend->set_compute_stream(compute);
    return backend;
  }

  void* upload(const Bytes& bytes) override {
    const cuda::DeviceScope scope(device);
    void* data = nullptr;
    cuda::check(cudaMalloc(&data, bytes.size()), "cudaMalloc");
    blocks.emplace_back(data);
    copy(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
    cuda::check(cudaStreamSynchronize(compute), "cudaStreamSynchronize");
    return data;
  }

  Bytes download(void* data, std::size_t size) override {
    const cuda::DeviceScope scope(device);
    Bytes bytes(size);
    copy(bytes.data(), data, size, cudaMemcpyDeviceToHost);
    cuda::check(cudaStreamSynchronize(compute), "cudaStreamSynchronize");
    return bytes;
  }

  void fill(void* data, int byte, std::size_t size) override {
    const cuda::DeviceScope scope(device);
    cuda::check(cudaMemsetAsync(data, byte, size, compute), "cudaMemsetAsync");
  }

  void duplicate(void* to, void* from, std::size_t size) override {
    const cuda::DeviceScope scope(device);
    copy(to, from, size, cudaMemcpyDeviceToDevice);
  }

  void copy(void* to, const void* from, std::size_t size, cudaMemcpyKind kind) const {
    cuda::check(cudaMemcpyAsync(to, from, size, kind, compute), "cudaMemcpyAsync");
  }

  int device = 0;
  cudaStream_t compute = nullptr;
  std::vector<cuda::DeviceMemory> blocks;
  std::vector<std::string> warnings;
};

}  // namespace ebbtide::runtime

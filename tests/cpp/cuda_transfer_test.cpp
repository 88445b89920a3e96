#include "cuda/cuda_transfer.h"

#include "cuda/handles.h"
#include "tests/cpp/transfer_contract.h"

namespace ebbtide::runtime {

struct CudaMemory {
  static bool available() {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  }

  static std::unique_ptr<TransferBackend> make() {
    return cuda::make_cuda_transfer(0, std::nullopt,
                                    [](const std::string& text) { FAIL() << text; });
  }

  void* upload(const Bytes& bytes) {
    void* data = nullptr;
    cuda::check(cudaMalloc(&data, bytes.size()), "cudaMalloc");
    blocks.emplace_back(data);
    cuda::check(cudaMemcpy(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice), "cudaMemcpy");
    return data;
  }

  static Bytes download(void* data, std::size_t size) {
    Bytes bytes(size);
    cuda::check(cudaMemcpy(bytes.data(), data, size, cudaMemcpyDeviceToHost), "cudaMemcpy");
    return bytes;
  }

  std::vector<cuda::DeviceMemory> blocks;
};

INSTANTIATE_TYPED_TEST_SUITE_P(Gpu, TransferContract, CudaMemory);

TEST(CudaTransfer, NamesTheCallThatFailsWithoutADriverOrADevice) {
  EXPECT_THAT([] { cuda::make_cuda_transfer(9999, std::nullopt, {}); },
              testing::ThrowsMessage<std::runtime_error>(
                  testing::ContainsRegex("cuda[GS]etDevice failed: ")));
}

}  // namespace ebbtide::runtime

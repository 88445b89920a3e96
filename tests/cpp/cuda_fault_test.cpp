#include "cuda/cuda_transfer.h"
#include "tests/cpp/cuda_runtime_double.h"
#include "tests/cpp/transfer_contract.h"

namespace ebbtide::runtime {

using cuda::runtime_double;
using testing::HasSubstr;

struct OverTheDouble : HostMemoryAsDevice {
  OverTheDouble() { runtime_double() = {}; }

  std::unique_ptr<TransferBackend> make() {
    return cuda::make_cuda_transfer(0, std::nullopt,
                                    [this](const std::string& text) { warnings.push_back(text); });
  }

  std::vector<std::string> warnings;
};

INSTANTIATE_TYPED_TEST_SUITE_P(CudaDouble, TransferContract, OverTheDouble);

TEST(CudaFaults, FailedPinningWarnsOnceAndGoesOnInPageableMemory) {
  OverTheDouble device;
  const auto backend = device.make();
  EXPECT_EQ(backend->allocate_slab(100).size(), 100);
  runtime_double().can_pin = false;
  const HostBlock block{backend->allocate_slab(60), backend->allocate_slab(40)};
  void* target = device.upload(pattern(100, 2));
  backend->copy_out(device.upload(pattern(100, 1)), block)->await();
  backend->copy_in(target, block)->await();
  EXPECT_EQ(OverTheDouble::download(target, 100), pattern(100, 1));
  EXPECT_THAT(device.warnings, testing::ElementsAre(HasSubstr("pageable")));
  EXPECT_GT(backend->bytes_per_second(), 0);
}

TEST(CudaFaults, AFailedCopyNamesTheCallAndLeaksNothing) {
  OverTheDouble device;
  auto backend = device.make();
  const HostBlock block{backend->allocate_slab(100)};
  void* source = device.upload(pattern(100, 1));
  runtime_double().can_copy = false;
  EXPECT_THAT([&] { backend->copy_out(source, block); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("cudaMemcpyAsync failed")));
  runtime_double().can_copy = true;
  backend->copy_out(source, block)->await();
  backend.reset();
  EXPECT_EQ(runtime_double().live_handles, 0);
}

}  // namespace ebbtide::runtime

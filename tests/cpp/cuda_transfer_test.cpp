#include "tests/cpp/cuda_memory.h"

namespace ebbtide::runtime {

struct CudaMemoryOnASideStream : CudaMemory {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the suite is a template.
  std::unique_ptr<TransferBackend> make() {
    stream = cuda::make_side_stream();
    compute = stream.get();
    return CudaMemory::make();
  }

  cuda::Stream stream;
};

using Fixtures = testing::Types<CudaMemory, CudaMemoryOnASideStream>;
INSTANTIATE_TYPED_TEST_SUITE_P(Gpu, TransferContract, Fixtures);

TEST(CudaTransfer, NamesTheCallThatFailsWithoutADriverOrADevice) {
  EXPECT_THAT([] { cuda::make_cuda_transfer(9999, std::nullopt, {}); },
              testing::ThrowsMessage<std::runtime_error>(
                  testing::ContainsRegex("^cuda[A-Za-z]+ failed: ")));
}

}  // namespace ebbtide::runtime

#include "runtime/transfer/cpu_transfer.h"

#include "runtime/support/stopwatch.h"
#include "tests/cpp/transfer_contract.h"

namespace ebbtide::runtime {

struct CpuMemory : HostMemoryAsDevice {
  static std::unique_ptr<TransferBackend> make() { return make_cpu_transfer(std::nullopt); }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu, TransferContract, CpuMemory);

TEST(CpuTransfer, IsNeverFasterThanItsLink) {
  const auto backend = make_cpu_transfer(1e6);
  const HostExtent slab = backend->allocate_slab(20'000);
  const Bytes source(10'000);
  const Stopwatch copying;
  const auto first = backend->copy_out(source.data(), {slab.first(10'000)});
  backend->copy_out(source.data(), {slab.last(10'000)})->await();
  EXPECT_GE(copying.seconds(), 0.02);
}

}  // namespace ebbtide::runtime

// The real cuda/, over the double of the CUDA runtime.
#include "cuda/driver.h"
#include "tests/cpp/cuda_memory.h"
#include "tests/virtual/machine.h"

namespace ebbtide::runtime {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using virtual_device::Machine;

/// Fails the test on any race, misuse or leak.
struct OverTheDouble : CudaMemory {
  OverTheDouble() {
    machine.behaviour = {};
    machine.counts.clear();
    Machine::bound_device() = -1;
  }
  OverTheDouble(const OverTheDouble&) = delete;
  OverTheDouble& operator=(const OverTheDouble&) = delete;
  ~OverTheDouble() override {
    blocks.clear();
    EXPECT_THAT(std::exchange(machine.faults, {}), IsEmpty());
    EXPECT_EQ(machine.counts["handles"], 0);
  }

  cudaStream_t new_stream() {
    return reinterpret_cast<cudaStream_t>(&machine.new_stream(device, "user", false));
  }

  Machine& machine = Machine::get();
};

struct WithEarlyCopiesAndAnIdleHost : OverTheDouble {
  WithEarlyCopiesAndAnIdleHost() {
    machine.behaviour.runs_copies_late = machine.behaviour.host_runs_ahead = false;
  }
};

struct OnAStreamOfTheSecondDevice : OverTheDouble {
  OnAStreamOfTheSecondDevice() {
    device = 1;
    compute = new_stream();
  }
};

struct WithNoPinnedMemory : OverTheDouble {
  WithNoPinnedMemory() { machine.behaviour.pin_limit_bytes = 0; }
};

using Fixtures = testing::Types<OverTheDouble, WithEarlyCopiesAndAnIdleHost,
                                OnAStreamOfTheSecondDevice, WithNoPinnedMemory>;
INSTANTIATE_TYPED_TEST_SUITE_P(CudaDouble, TransferContract, Fixtures);

/// Awaits a copy on one compute stream, and uses it on the next.
void change_streams_after_a_copy(OverTheDouble& device, TransferBackend& backend) {
  const HostBlock block{backend.allocate_slab(100)};
  void* source = device.upload(pattern(100, 1));
  device.fill(source, 1, 100);
  backend.copy_out(source, block)->await();
  device.compute = device.new_stream();
  backend.set_compute_stream(device.compute);
  device.fill(source, 2, 100);
}

TEST(CudaDouble, LeavingOutAnyOneWaitIsARace) {
  const auto run = [](double omitted) {
    OverTheDouble device;
    const auto backend = device.make();
    device.machine.behaviour.waits_before_omission = omitted;
    copies_between_compute(device, *backend);
    change_streams_after_a_copy(device, *backend);
    return std::pair(device.machine.counts["waits"], std::exchange(device.machine.faults, {}));
  };
  const auto [wait_count, faults] = run(-1);
  EXPECT_EQ(wait_count, 11);
  EXPECT_THAT(faults, IsEmpty());
  for (int omitted = 0; omitted < wait_count; ++omitted) {
    EXPECT_THAT(run(omitted).second, testing::Contains(HasSubstr("race"))) << "wait " << omitted;
  }
}

TEST(CudaDouble, ALateCopyThatIsNotWaitedForGivesWrongBytes) {
  OverTheDouble device;
  device.machine.behaviour.omitted_waits = "default<out";
  EXPECT_FALSE(copies_between_compute(device, *device.make()));
  device.machine.faults.clear();
}

TEST(CudaDouble, AnyCallMayFailWithNoRaceNoLeakAndNoWrongResult) {
  int errors = 0;
  bool has_struck = true;
  for (int calls = 0; has_struck; ++calls) {
    OverTheDouble device;
    device.machine.behaviour.calls_before_failure = calls;
    try {
      EXPECT_TRUE(copies_between_compute(device, *device.make())) << "call " << calls;
    } catch (const std::runtime_error& error) {
      EXPECT_THAT(error.what(), testing::ContainsRegex("^cuda[A-Za-z]+ failed: "));
      ++errors;
    }
    has_struck = device.machine.behaviour.calls_before_failure < 0;
  }
  EXPECT_GT(errors, 50);
}

TEST(CudaDouble, PastThePinningLimitItWarnsOnceAndGoesOnInPageableMemory) {
  OverTheDouble device;
  const auto backend = device.make();
  device.machine.behaviour.pin_limit_bytes = 50;
  const HostBlock block{backend->allocate_slab(50), backend->allocate_slab(30),
                        backend->allocate_slab(20)};
  void* target = device.upload(pattern(100, 2));
  backend->copy_out(device.upload(pattern(100, 1)), block)->await();
  backend->copy_in(target, block)->await();
  EXPECT_EQ(device.download(target, 100), pattern(100, 1));
  EXPECT_THAT(device.warnings, ElementsAre(HasSubstr("pageable")));
}

TEST(CudaDouble, CopiesNeverBlockTheHostAndOverlapTheLegacyDefaultStream) {
  OverTheDouble device;
  device.machine.behaviour.link_bytes_per_second = 1e6;
  const auto backend = device.make();
  EXPECT_NEAR(backend->bytes_per_second(), 1e6, 1e3);
  const HostBlock block{backend->allocate_slab(1'000'000)};
  void* source = device.upload(Bytes(1'000'000));
  device.machine.counts["synchronizations"] = 0;
  virtual_device::Stream& compute = device.machine.default_stream(0);
  const auto copy = backend->copy_out(source, block);
  const double start_seconds = compute.ready_seconds;
  device.machine.submit(compute, {.seconds = 0.75});
  copy->await();
  EXPECT_EQ(device.machine.counts["synchronizations"], 0);
  EXPECT_NEAR(compute.ready_seconds - start_seconds, 1, 1e-6);
  EXPECT_NEAR(backend->stall_seconds(), 0.25, 1e-6);
}

TEST(CudaDouble, UsingTheSecondDeviceMakesNoContextOnTheFirst) {
  OverTheDouble device;
  device.device = 1;
  EXPECT_TRUE(copies_between_compute(device, *device.make()));
  EXPECT_EQ(device.machine.counts["context 1"], 1);
  EXPECT_EQ(device.machine.counts["context 0"], 0);
  EXPECT_EQ(Machine::bound_device(), -1);
}

TEST(CudaDouble, KnowsItsCopyEnginesAndWhatIsCapturing) {
  OverTheDouble device;
  EXPECT_TRUE(device.make()->is_duplex());
  device.machine.behaviour.copy_engines = 1;
  EXPECT_FALSE(device.make()->is_duplex());

  cudaStream_t stream = device.new_stream();
  EXPECT_FALSE(cuda::driver().is_capturing(stream));
  reinterpret_cast<virtual_device::Stream*>(stream)->is_capturing = true;
  EXPECT_TRUE(cuda::driver().is_capturing(stream));
}

}  // namespace ebbtide::runtime

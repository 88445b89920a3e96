// The contract of runtime/transfer/transfer.h, as tests that every back end must pass. A fixture is
// a DeviceAccess that also gives available() and make().
#pragma once

#include <gmock/gmock.h>

#include <cstring>
#include <list>

#include "runtime/transfer/contract.h"

namespace ebbtide::runtime {

/// The start of a fixture for a back end whose device memory is the host's.
struct HostMemoryAsDevice : DeviceAccess {
  static bool available() { return true; }
  void* upload(const Bytes& bytes) override { return blocks.emplace_back(bytes).data(); }
  Bytes download(void* data, std::size_t size) override {
    return {static_cast<std::byte*>(data), static_cast<std::byte*>(data) + size};
  }
  void fill(void* data, int byte, std::size_t size) override { std::memset(data, byte, size); }
  void duplicate(void* to, void* from, std::size_t size) override { std::memcpy(to, from, size); }

  std::list<Bytes> blocks;
};

template <typename Fixture>
class TransferContract : public testing::Test {
 protected:
  void SetUp() override {
    if (!Fixture::available()) GTEST_SKIP() << "no GPU";
    backend = device.make();
  }

  Fixture device;
  std::unique_ptr<TransferBackend> backend;
};

TYPED_TEST_SUITE_P(TransferContract);

TYPED_TEST_P(TransferContract, KeepsEveryRule) {
  for (const TransferRule& rule : transfer_rules()) {
    EXPECT_TRUE(rule.holds(this->device, *this->backend)) << rule.name;
  }
}

TYPED_TEST_P(TransferContract, KnowsItsRateAndResetsItsStalls) {
  EXPECT_GT(this->backend->bytes_per_second(), 1e6);
  const HostExtent slab = this->backend->allocate_slab(1 << 20);
  this->backend->copy_out(this->device.upload(pattern(slab.size(), 0)), {slab})->await();
  EXPECT_GT(this->backend->stall_seconds(), 0);
  this->backend->reset_stall_seconds();
  EXPECT_EQ(this->backend->stall_seconds(), 0);
}

REGISTER_TYPED_TEST_SUITE_P(TransferContract, KeepsEveryRule, KnowsItsRateAndResetsItsStalls);

}  // namespace ebbtide::runtime

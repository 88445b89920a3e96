// The contract of runtime/transfer.h, as tests that every back end must pass. A fixture type gives
// available(), make(), device memory through upload() and download(), and compute that the host
// need not wait for: fill() and duplicate().
#pragma once

#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <list>
#include <vector>

#include "runtime/transfer/transfer.h"

namespace ebbtide::runtime {

using Bytes = std::vector<std::byte>;

inline Bytes pattern(std::size_t size, std::size_t seed) {
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; ++at)
    bytes[at] = static_cast<std::byte>(at * 31 + at / 251 + seed);
  return bytes;
}

/// The start of a fixture for a back end whose device memory is the host's.
struct HostMemoryAsDevice {
  static bool available() { return true; }
  void* upload(Bytes bytes) { return blocks.emplace_back(std::move(bytes)).data(); }
  static Bytes download(void* data, std::size_t size) {
    return {static_cast<std::byte*>(data), static_cast<std::byte*>(data) + size};
  }
  static void fill(void* data, int byte, std::size_t size) { std::memset(data, byte, size); }
  static void duplicate(void* to, void* from, std::size_t size) { std::memcpy(to, from, size); }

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

TYPED_TEST_P(TransferContract, BringsBackWhatWentOutThroughScatteredExtents) {
  const HostExtent slab = this->backend->allocate_slab(5000);
  ASSERT_EQ(slab.size(), 5000);
  const HostBlock block{slab.subspan(3001, 1999), slab.subspan(7, 1)};
  void* source = this->device.upload(pattern(2000, 1));
  void* target = this->device.upload(pattern(2000, 2));
  this->backend->copy_out(source, block)->await();
  this->backend->copy_in(target, block)->await();
  EXPECT_EQ(this->device.download(target, 2000), pattern(2000, 1));
}

TYPED_TEST_P(TransferContract, KeepsManyCopiesInFlightApart) {
  constexpr std::size_t kCopies = 16;
  constexpr std::size_t kSize = 100'000;
  const HostExtent slab = this->backend->allocate_slab(kCopies * kSize);
  std::vector<std::unique_ptr<Copy>> copies;
  std::vector<void*> targets;
  for (std::size_t index = 0; index < kCopies; ++index) {
    targets.push_back(this->device.upload(pattern(kSize, index)));
    copies.push_back(this->backend->copy_out(targets.back(), {slab.subspan(index * kSize, kSize)}));
  }
  // Destroying a copy awaits it.
  copies.clear();
  for (std::size_t index = 0; index < kCopies; ++index) {
    copies.push_back(
        this->backend->copy_in(targets[kCopies - 1 - index], {slab.subspan(index * kSize, kSize)}));
  }
  for (std::size_t index = 0; index < kCopies; ++index) {
    copies[index]->await();
    EXPECT_EQ(this->device.download(targets[kCopies - 1 - index], kSize), pattern(kSize, index));
  }
}

/// Each copy has compute right before and right after it, on the same memory, and the host block is
/// used twice. So every wait that a back end makes is needed here. Returns whether all came right.
template <typename Fixture>
bool copies_between_compute(Fixture& device, TransferBackend& backend) {
  constexpr std::size_t kSize = 1 << 22;
  const HostBlock block{backend.allocate_slab(kSize)};
  void* scratch = device.upload(Bytes(kSize));
  const std::array results{device.upload(Bytes(kSize)), device.upload(Bytes(kSize)),
                           device.upload(Bytes(kSize)), device.upload(Bytes(kSize))};
  for (int round = 0; round < 4; round += 2) {
    device.fill(scratch, round + 1, kSize);
    backend.copy_out(scratch, block)->await();
    device.fill(scratch, round, kSize);
    device.duplicate(results.at(round), scratch, kSize);
    backend.copy_in(scratch, block)->await();
    device.duplicate(results.at(round + 1), scratch, kSize);
  }
  bool is_right = true;
  for (int index = 0; index < 4; ++index) {
    const Bytes expected(kSize, static_cast<std::byte>(index));
    is_right = device.download(results.at(index), kSize) == expected && is_right;
  }
  return is_right;
}

TYPED_TEST_P(TransferContract, OrdersEachCopyAfterEarlierComputeAndBeforeLater) {
  EXPECT_TRUE(copies_between_compute(this->device, *this->backend));
}

TYPED_TEST_P(TransferContract, KnowsItsRateAndResetsItsStalls) {
  EXPECT_GT(this->backend->bytes_per_second(), 1e6);
  const HostExtent slab = this->backend->allocate_slab(1 << 20);
  this->backend->copy_out(this->device.upload(pattern(slab.size(), 0)), {slab})->await();
  EXPECT_GT(this->backend->stall_seconds(), 0);
  this->backend->reset_stall_seconds();
  EXPECT_EQ(this->backend->stall_seconds(), 0);
}

REGISTER_TYPED_TEST_SUITE_P(TransferContract, BringsBackWhatWentOutThroughScatteredExtents,
                            KeepsManyCopiesInFlightApart,
                            OrdersEachCopyAfterEarlierComputeAndBeforeLater,
                            KnowsItsRateAndResetsItsStalls);

}  // namespace ebbtide::runtime

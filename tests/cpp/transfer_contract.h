// The contract of runtime/transfer.h, as tests that every back end must pass. A fixture type gives
// available(), make(), and device memory through upload() and download().
#pragma once

#include <gmock/gmock.h>

#include <list>
#include <vector>

#include "runtime/transfer.h"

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

TYPED_TEST_P(TransferContract, KnowsItsRateAndResetsItsStalls) {
  EXPECT_GT(this->backend->bytes_per_second(), 1e6);
  const HostExtent slab = this->backend->allocate_slab(1 << 20);
  this->backend->copy_out(this->device.upload(pattern(slab.size(), 0)), {slab})->await();
  EXPECT_GT(this->backend->stall_seconds(), 0);
  this->backend->reset_stall_seconds();
  EXPECT_EQ(this->backend->stall_seconds(), 0);
}

REGISTER_TYPED_TEST_SUITE_P(TransferContract, BringsBackWhatWentOutThroughScatteredExtents,
                            KeepsManyCopiesInFlightApart, KnowsItsRateAndResetsItsStalls);

}  // namespace ebbtide::runtime

// Checks of replays, with checksums that arrive late, as an accelerator's do.
#include <gmock/gmock.h>

#include "tests/cpp/toy_framework.h"

namespace ebbtide::runtime {
namespace {

using testing::ElementsAre;
using testing::Field;

class LateChecksummer final : public Checksummer {
 public:
  explicit LateChecksummer(int& waits) : waits_(waits) {}

  Checksum start(Buffer& buffer, Sample /*sample*/) override {
    auto checksum = std::make_shared<std::optional<std::uint64_t>>();
    pending_.emplace_back(checksum, hash_of(*tensor_of(buffer)));
    return checksum;
  }
  void finish() override {
    ++waits_;
    for (const auto& [checksum, hash] : std::exchange(pending_, {})) *checksum = hash;
  }

 private:
  int& waits_;
  std::vector<std::pair<std::shared_ptr<std::optional<std::uint64_t>>, std::uint64_t>> pending_;
};

class Verification : public testing::Test {
 protected:
  /// Three ops in a row, of which only the last result is saved. It is evicted and unpacked again.
  /// Returns what backward got.
  Words run_step(bool writes_unseen) {
    Engine& engine = toy.engine;
    engine.begin_step({});
    ToyTensor value = toy.run({.salt = 1, .words = 64}, {input});
    value = toy.run({.salt = 2, .words = 64}, {value});
    if (writes_unseen) ++value->back();
    value = toy.run({.salt = 3, .words = 64}, {value});
    Save& save = engine.save(toy.value_of(value));
    const std::int64_t tick = engine.tick();
    forward_result = *value;
    value.reset();
    engine.evict(kPlenty);
    Words unpacked = *tensor_of(*engine.unpack(save, tick).buffer);
    EXPECT_FALSE(engine.find_mismatch(false));
    mismatch = engine.find_mismatch(true);
    engine.release(save);
    engine.end_step(!mismatch, [](std::span<double>, bool) { return true; });
    return unpacked;
  }

  static constexpr std::int64_t kPlenty = 1 << 30;
  int waits = 0;
  ToyFramework toy{{.device_bytes = kPlenty}, 600, std::make_unique<LateChecksummer>(waits)};
  ToyTensor input = toy.make(64);
  Words forward_result;
  std::optional<Mismatch> mismatch;
};

TEST_F(Verification, AnHonestStepWaitsOnceAndFindsNothing) {
  for (int step = 1; step <= 3; ++step) {
    EXPECT_EQ(run_step(false), forward_result);
    EXPECT_EQ(toy.engine.stats().recomputed_ops, 3);
    EXPECT_FALSE(mismatch);
    EXPECT_EQ(waits, step);
  }
}

TEST_F(Verification, BlamesEveryUncheckedReplayThatLedToAMismatchAndThenKeepsTheValue) {
  run_step(false);
  EXPECT_NE(run_step(true), forward_result);
  ASSERT_TRUE(mismatch);
  EXPECT_THAT(
      mismatch.value_or(Mismatch{}).suspects,
      ElementsAre(Field(&OpOrigin::kind, 3), Field(&OpOrigin::kind, 2), Field(&OpOrigin::kind, 1)));
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(run_step(true), forward_result);
    EXPECT_FALSE(mismatch);
    EXPECT_EQ(toy.engine.stats().recomputed_ops, 0);
  }
}

}  // namespace
}  // namespace ebbtide::runtime

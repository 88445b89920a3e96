#include "runtime/engine.h"

#include <gmock/gmock.h>

#include <random>
#include <ranges>

#include "runtime/support/scope_exit.h"
#include "tests/cpp/toy_framework.h"

namespace ebbtide::runtime {
namespace {

using testing::HasSubstr;

constexpr std::int64_t kPlenty = 1 << 30;

/// A random forward with skips, in-place ops, opaque ops and unseen writes, then its backward.
/// Returns a hash of everything that backward was given.
std::uint64_t train_step(ToyFramework& toy, unsigned seed, std::size_t scale = 16) {
  std::mt19937 random(seed);
  Engine& engine = toy.engine;
  std::vector<std::pair<Save*, std::int64_t>> saves;
  bool is_complete = false;
  engine.begin_step({});
  const ScopeExit end([&] {
    for (const auto& save : saves) engine.release(*save.first);
    engine.end_step(is_complete, [](std::span<double>, bool) { return true; });
  });

  ToyTensor newest = toy.make(scale);
  ToyTensor skip = toy.make(scale);
  for (std::uint64_t salt = 0; salt < 50; ++salt) {
    const ToyFramework::Op op{salt, scale * (1 + random() % 4), random() % 5 == 0,
                              random() % 15 != 0};
    ToyTensor output = random() % 3 == 0 ? toy.run(op, {newest, skip}) : toy.run(op, {newest});
    if (random() % 4 == 0 && output != newest) skip = newest;
    newest = std::move(output);
    if (random() % 4 != 0) saves.emplace_back(&engine.save(toy.value_of(newest)), engine.tick());
    if (random() % 40 == 0) ++skip->front();
  }
  ToyTensor gradient = toy.run({.words = scale, .is_replayable = false}, {newest});
  newest.reset();
  skip.reset();
  for (; !saves.empty(); saves.pop_back()) {
    const ToyTensor saved =
        tensor_of(*engine.unpack(*saves.back().first, saves.back().second).buffer);
    gradient = toy.run({.words = scale, .is_replayable = false}, {gradient, saved}, true);
    engine.release(*saves.back().first);
  }
  is_complete = true;
  return hash_of(*gradient);
}

struct PlainRun {
  explicit PlainRun(unsigned seed, std::size_t scale = 16) {
    ToyFramework toy({.device_bytes = kPlenty, .recompute = false});
    result = train_step(toy, seed, scale);
    peak_bytes = toy.peak_bytes;
  }

  std::uint64_t result;
  std::int64_t peak_bytes;
};

TEST(Engine, RandomProgramsAreExactAndInsideTheBudgetOnlineAndPlanned) {
  constexpr unsigned kSeeds = 45;
  unsigned planned_runs = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const PlainRun plain(seed);
    const std::int64_t budget_bytes = plain.peak_bytes * (50 + seed % 40) / 100;
    ToyFramework toy({budget_bytes, seed % 3 == 0 ? 0 : kPlenty, seed % 3 != 1});
    try {
      for (int step = 0; step < 3; ++step) {
        ASSERT_EQ(train_step(toy, seed), plain.result);
        EXPECT_GT(toy.engine.stats().recomputed_ops + toy.engine.stats().offloaded_bytes, 0);
      }
      planned_runs += toy.engine.stats().predicted_peak_bytes > 0 ? 1 : 0;
    } catch (const OverBudget&) {
      EXPECT_EQ(seed % 3, 0) << "with offload there is always room";
    }
    EXPECT_LE(toy.peak_bytes, budget_bytes);
    EXPECT_EQ(toy.used_bytes(), 0);
    EXPECT_THAT(toy.warnings, testing::IsEmpty());
  }
  EXPECT_GE(planned_runs, kSeeds * 8 / 10);
}

TEST(Engine, AFailedCopyOutFallsBackToRecomputation) {
  const PlainRun plain(1, 512);
  ToyFramework toy({plain.peak_bytes * 2 / 3, kPlenty});
  toy.faults.good_copies_out = 1;
  EXPECT_EQ(train_step(toy, 1, 512), plain.result);
  EXPECT_THAT(toy.warnings, testing::ElementsAre(HasSubstr("the link is down")));
  EXPECT_GT(toy.engine.stats().recomputed_ops, 0);
  EXPECT_LE(toy.peak_bytes, plain.peak_bytes * 2 / 3);
}

TEST(Engine, AFailedFetchIsAnErrorAndTheNextStepWorks) {
  const PlainRun plain(1);
  for (int earlier_steps = 0; earlier_steps < 3; ++earlier_steps) {
    ToyFramework toy({plain.peak_bytes / 2, kPlenty, false});
    for (int step = 0; step < earlier_steps; ++step) train_step(toy, 1);
    toy.faults.good_copies_in = 2;
    EXPECT_THAT([&] { train_step(toy, 1); },
                testing::ThrowsMessage<std::runtime_error>(HasSubstr("the link is down")));
    EXPECT_EQ(toy.used_bytes(), 0);
    EXPECT_EQ(train_step(toy, 1), plain.result);
    EXPECT_GT(toy.engine.stats().offloaded_bytes, 0);
  }
}

TEST(Engine, AHostThatGivesNoMemoryLeavesRecomputation) {
  const PlainRun plain(1, 512);
  ToyFramework toy({plain.peak_bytes * 2 / 3, kPlenty});
  toy.faults.most_slab_bytes = 0;
  for (int step = 0; step < 2; ++step) EXPECT_EQ(train_step(toy, 1, 512), plain.result);
  EXPECT_EQ(toy.warnings.size(), 1);
  EXPECT_EQ(toy.engine.stats().offloaded_bytes, 0);
  EXPECT_GT(toy.engine.stats().recomputed_ops, 0);
}

TEST(Engine, WhatCanBeReplayedLeavesAFullHostToWhatCannot) {
  constexpr std::size_t kWords = 512;
  constexpr std::int64_t kValueBytes = 8 * kWords;
  const auto train = [](ToyFramework& toy) {
    toy.engine.begin_step({});
    std::vector<std::pair<Save*, std::int64_t>> saves;
    const ToyTensor input = toy.make(kWords);
    // The first twelve are slow to replay, so they fill the host.
    for (std::uint64_t op = 0; op < 24; ++op) {
      const ToyTensor output =
          toy.run({.salt = 8 + 9 * op, .words = kWords, .is_replayable = op < 12}, {input});
      saves.emplace_back(&toy.engine.save(toy.value_of(output)), toy.engine.tick());
    }
    std::uint64_t hash = 0;
    for (const auto& [save, tick] : saves | std::views::reverse) {
      hash = mix(hash, hash_of(*tensor_of(*toy.engine.unpack(*save, tick).buffer)));
      toy.engine.release(*save);
    }
    toy.engine.end_step(true, [](std::span<double>, bool) { return true; });
    return hash;
  };
  ToyFramework plain({.device_bytes = kPlenty, .recompute = false});
  ToyFramework toy({4 * kValueBytes, 12 * kValueBytes});
  EXPECT_EQ(train(toy), train(plain));
  EXPECT_GT(toy.engine.stats().offloaded_bytes, 12 * kValueBytes);
  EXPECT_GT(toy.engine.stats().recomputed_ops, 0);
  EXPECT_LE(toy.peak_bytes, 4 * kValueBytes);
}

TEST(Engine, AnImpossibleBudgetThrowsAndASmallerStepThenWorks) {
  const PlainRun plain(2);
  ToyFramework toy({plain.peak_bytes / 2, kPlenty});
  EXPECT_THROW(train_step(toy, 2, 1024), OverBudget);
  EXPECT_EQ(train_step(toy, 2), plain.result);
  EXPECT_LE(toy.peak_bytes, plain.peak_bytes / 2);
}

TEST(Engine, StepsThatDoNotWaitForTheirPlanAreExactAndGetItLater) {
  const PlainRun plain(1);
  ToyFramework toy({plain.peak_bytes * 2 / 3, kPlenty}, 0);
  while (toy.engine.stats().predicted_peak_bytes == 0) {
    ASSERT_EQ(train_step(toy, 1), plain.result);
    EXPECT_GT(toy.engine.stats().recomputed_ops + toy.engine.stats().offloaded_bytes, 0);
  }
  EXPECT_EQ(toy.engine.stats().plans_made, 1);
  EXPECT_LE(toy.peak_bytes, plain.peak_bytes * 2 / 3);
}

TEST(Engine, MayBeDestroyedWhileItPlans) {
  const PlainRun plain(1);
  for (int steps = 2; steps < 8; ++steps) {
    ToyFramework toy({plain.peak_bytes * 2 / 3, kPlenty}, 0);
    for (int step = 0; step < steps; ++step) EXPECT_EQ(train_step(toy, 1), plain.result);
  }
}

TEST(Engine, RemembersABoundedNumberOfSteps) {
  ToyFramework toy({kPlenty});
  for (unsigned seed = 0; seed < 2 * PlanCache::kMostSteps; ++seed) train_step(toy, seed);
  EXPECT_EQ(toy.engine.known_step_count(), PlanCache::kMostSteps);
  EXPECT_THAT(toy.engine.list_values(), testing::IsEmpty());
}

}  // namespace
}  // namespace ebbtide::runtime

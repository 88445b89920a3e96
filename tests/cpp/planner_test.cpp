#include "planner/planner.h"

#include <gmock/gmock.h>
#include <oneapi/tbb/task_arena.h>

#include "bench/graphs.h"
#include "planner/plan_check.h"
#include "planner/search/checked_plan.h"
#include "planner/search/level_tree.h"
#include "planner/search/local_search.h"
#include "planner/search/lowering.h"
#include "planner/search/min_cut.h"
#include "planner/search/walk.h"
#include "planner/simulator.h"
#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::int64_t count(const Plan& plan, ActionKind kind) {
  return std::ranges::count(plan.actions, kind, &Action::kind);
}

Plan planned(const Problem& problem) {
  std::optional<Plan> plan = make_plan(problem);
  if (!plan) throw std::runtime_error("no plan was found");
  return *std::move(plan);
}

TEST(Planner, EvictsNothingFromAStepThatFits) {
  const Plan plan = planned({chain(8, 100), {}, {800, 1000}});
  EXPECT_EQ(count(plan, ActionKind::kFree), std::ssize(plan.actions));
  EXPECT_EQ(plan.peak_bytes, 800);
}

TEST(Planner, ReplaysEachDroppedLayerOnceWhereThatIsEnough) {
  // Keeping 6 of 12 takes at least 6 replays.
  EXPECT_EQ(count(planned({chain(12, 100), {}, {600}}), ActionKind::kReplay), 6);
}

TEST(Planner, ReplaysRepeatedlyAtTheFloorAndGivesUpBelowIt) {
  // With room for an op's input and output alone, layers 4, 3, 2, 1 need at least 4 + 2 replays.
  const Plan plan = planned({chain(6, 100), {}, {200}});
  EXPECT_GE(count(plan, ActionKind::kReplay), 6);
  EXPECT_EQ(plan.peak_bytes, 200);
  EXPECT_FALSE(make_plan({chain(6, 100), {}, {199, 1000}}));
}

TEST(Planner, HidesCopiesOnAFastLinkAndRecomputesOnASlowOne) {
  Problem problem{chain(12, 100), {.link_bytes_per_second = 400, .action_seconds = 0}, {600, 1200}};
  const Plan fast = planned(problem);
  EXPECT_EQ(count(fast, ActionKind::kReplay), 0);
  EXPECT_DOUBLE_EQ(fast.step_seconds, 25);
  problem.device.link_bytes_per_second = 1;
  EXPECT_EQ(count(planned(problem), ActionKind::kCopyOut), 0);
}

TEST(Planner, RecomputesWhatTheHostHasNoRoomFor) {
  const Plan plan = planned({chain(12, 100), {.link_bytes_per_second = 400}, {600, 200}});
  EXPECT_EQ(count(plan, ActionKind::kCopyOut), 2);
  EXPECT_EQ(count(plan, ActionKind::kReplay), 4);
}

TEST(Planner, ObeysPlacements) {
  Problem problem{chain(6, 100), {}, {10'000, 10'000, false}};
  problem.graph.values[2].placement = Placement::kHost;
  EXPECT_THAT(planned(problem).actions, testing::Contains(Action{3, ActionKind::kCopyOut, 2}));
  problem.limits.device_bytes = 599;
  for (Value& value : problem.graph.values) value.placement = Placement::kDevice;
  EXPECT_FALSE(make_plan(problem));
}

/// A dear op makes a small value that is not saved; cheap ops make two large saved ones from it.
Problem bottleneck() {
  GraphBuilder builder;
  const ValueId narrow = builder.op(10, {builder.input(0)}, 10);
  const ValueId first = builder.op(0.1, {narrow}, 1000);
  const ValueId second = builder.op(0.1, {first}, 1000);
  const ValueId rest = builder.op(10, {builder.op(10, {second}, 1, false)}, 2000, false);
  const ValueId gradient = builder.backward(1, {}, rest, 0);
  builder.backward(1, {first}, builder.backward(1, {second}, gradient, 0), 0);
  return {builder.finish(), {.action_seconds = 0}, {2011}};
}

TEST(Planner, CheckpointsOnAValueThatAutogradDidNotSave) {
  const Plan plan = planned(bottleneck());
  EXPECT_THAT(plan.held, testing::Contains(1));
  EXPECT_NEAR(plan.step_seconds, 33.2 + 0.2, 1e-9);
}

TEST(MinCut, CutsAtTheNarrowValue) {
  const Problem problem = bottleneck();
  const std::vector<bool> replayed = cheapest_ops_to_replay(Outlook(problem));
  EXPECT_THAT(std::vector(replayed.begin(), replayed.begin() + 4),
              testing::ElementsAre(false, true, true, false));
}

TEST(Planner, BoundsTheExtraTimeByWhatMustBeAwayAtThePeak) {
  // Four of ten layers, which take a second each to replay.
  Problem problem{chain(10, 100), {.link_bytes_per_second = 10}, {600}};
  EXPECT_NEAR(planned(problem).least_extra_seconds, 4, 0.05);
  // The host takes one of them.
  problem.device.link_bytes_per_second = 1e6;
  problem.limits.host_bytes = 100;
  EXPECT_NEAR(planned(problem).least_extra_seconds, 3, 0.05);
  problem.limits.host_bytes = 1000;
  EXPECT_EQ(planned(problem).least_extra_seconds, 0);
}

TEST(Planner, ReplaysAheadOfALargeGradientWhereThereIsNoRoomBesideIt) {
  GraphBuilder builder;
  const ValueId saved = builder.op(1, {builder.op(1, {builder.input(0)}, 600)}, 100);
  const ValueId loss = builder.op(1, {builder.op(1, {saved}, 0)}, 0, false);
  // Neither the saved value nor what it is made from can stay over this op.
  const ValueId small_gradient = builder.backward(1, {}, loss, 0);
  builder.graph().ops.back().workspace_bytes = 700;
  builder.backward(1, {saved}, builder.backward(1, {}, small_gradient, 500), 0);
  EXPECT_EQ(planned({builder.finish(), {}, {700}}).peak_bytes, 700);
}

TEST(Planner, GivesTheSamePlanOnAnyNumberOfThreads) {
  std::mt19937 random(7);
  Problem problem{random_graph(random, 60), {.link_bytes_per_second = 2e6}, {0, 100'000}};
  problem.limits.device_bytes = plain_peak_bytes(problem) / 2;
  EXPECT_EQ(tbb::task_arena(1).execute([&] { return planned(problem); }), planned(problem));
}

TEST(Planner, EveryPlanForARandomGraphPassesTheCheck) {
  int tight_plans = 0;
  constexpr int kSeeds = 90;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Problem problem{random_graph(random, 20 + seed % 30), {.link_bytes_per_second = 1e7}};
    problem.limits = {0, seed % 3 == 0 ? 0 : 1'000'000, seed % 3 != 1};
    problem.limits.device_bytes = plain_peak_bytes(problem) * (45 + seed % 50) / 100;
    const auto plan = make_plan(problem, seed % 2 == 0 ? Effort::kFull : Effort::kQuick);
    if (!plan) continue;
    ++tight_plans;
    const Verdict verdict = check_plan(problem, *plan);
    EXPECT_EQ(verdict.fault, "");
    EXPECT_EQ(verdict.peak_bytes, plan->peak_bytes);
    EXPECT_LE(plan->least_extra_seconds, plan->extra_seconds + 1e-7);
  }
  EXPECT_GE(tight_plans, kSeeds * 3 / 4);
}

Problem at_share_of_peak(Graph graph, double share) {
  Problem problem{std::move(graph), {.action_seconds = 0}};
  problem.limits.device_bytes =
      std::llround(share * static_cast<double>(plain_peak_bytes(problem)));
  return problem;
}

Plan walked(const Problem& problem, const EvictionPolicy& policy = {}) {
  const Outlook outlook(problem);
  const WalkResult result = walk(outlook, policy);
  if (!result.histories) throw std::runtime_error("the walk found no plan");
  return checked_plan(outlook, *result.histories);
}

TEST(Walk, TakesOneForwardAtMostAlongAChainWithRoomForCheckpoints) {
  for (const bool is_packed : {false, true}) {
    const Problem problem = at_share_of_peak(unrolled_gru(200, is_packed), 0.1);
    EXPECT_LE(walked(problem).extra_seconds, forward_seconds(problem.graph));
  }
}

TEST(Walk, StaysNearRevolveWhereLayersMustBeReplayedRepeatedly) {
  // With 10 checkpoints Revolve runs no layer of 286 more than 3 times. A replay's input and output
  // take two more places.
  const Plan plan = walked({chain(286, 100), {}, {1200}});
  EXPECT_LE(count(plan, ActionKind::kReplay), 3 * 286);
}

TEST(Walk, WorkGrowsLinearlyAlongAChain) {
  for (const std::int64_t host_bytes : {0L, 1L << 40}) {
    const auto work = [&](int cells) {
      Problem problem = at_share_of_peak(unrolled_gru(cells), 0.1);
      problem.limits.host_bytes = host_bytes;
      const WalkResult result = walk(Outlook(problem), {});
      EXPECT_TRUE(result.histories);
      return result.work;
    };
    EXPECT_LE(work(800), 5 * work(200));
  }
}

TEST(Walk, EveryWalkThroughARandomGraphPassesTheCheck) {
  int plans = 0;
  int nested_plans = 0;
  constexpr int kSeeds = 600;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Problem problem =
        at_share_of_peak(random_graph(random, 20 + seed % 40), 0.25 + seed % 11 * 0.05);
    problem.limits.host_bytes = seed % 3 == 0 ? 0 : static_cast<std::int64_t>(random() % 100'000);
    for (Value& value : problem.graph.values) {
      if (random() % 20 == 0)
        value.placement = seed % 2 == 0 ? Placement::kHost : Placement::kDevice;
    }
    const Outlook outlook(problem);
    const WalkResult result =
        walk(outlook, {.holds_checkpoints = seed % 4 < 2, .holds_roots = seed % 5 > 0});
    if (!result.histories) continue;
    const Plan plan = lower(problem, *result.histories, {});
    EXPECT_EQ(check_plan(problem, plan).fault, "");
    ++plans;
    nested_plans += std::ranges::any_of(*result.histories, [](const History& history) {
      return std::ranges::any_of(history, [](const Touch& touch) {
        return touch.kind == Touch::Kind::kReplay && pass_of(touch.moment) != kLastPass;
      });
    });
  }
  EXPECT_GE(plans, kSeeds / 2);
  EXPECT_GT(nested_plans, 0);
}

TEST(Planner, ReplaysAnOpTwiceBeforeOneUseWhereItsOutputCannotWait) {
  GraphBuilder builder;
  const ValueId wide = builder.op(1, {builder.input(0)}, 500);
  const ValueId narrow = builder.op(1, {builder.op(1, {wide}, 10)}, 10);
  builder.graph().ops.back().workspace_bytes = 200;
  const ValueId saved = builder.op(1, {wide, narrow}, 10);
  const ValueId loss = builder.op(1, {builder.op(1, {saved}, 0)}, 0, false);
  // Nothing can stay over this op. Beside its gradient, `wide` cannot wait while `narrow` is made.
  const ValueId gradient = builder.backward(1, {}, loss, 200);
  builder.graph().ops.back().workspace_bytes = 520;
  builder.backward(1, {saved}, gradient, 0);
  const Plan plan = planned({builder.finish(), {}, {720}});
  const auto replays_wide = [](const Action& action) {
    return action.kind == ActionKind::kReplay && action.target == 0;
  };
  EXPECT_EQ(std::ranges::count_if(plan.actions, replays_wide), 2);
}

TEST(Planner, ReachesTheOptimumWhereAGreedyEvictionLeadsToADeadEnd) {
  // Two of the small problems, with the optimum that bench/optimum.py finds for each.
  for (const auto& [seed, optimum_seconds] : {std::pair{6, 0.003555}, std::pair{12, 0.00932}}) {
    EXPECT_NEAR(planned(small_problem(seed)).extra_seconds, optimum_seconds, 1e-7);
  }
}

TEST(Schedule, ReplaysLeaveTheHistoryOfAWeightAlone) {
  const Problem problem = at_share_of_peak(unrolled_gru(8), 0.6);
  const Outlook outlook(problem);
  LocalSearch search(outlook, 0, 1'000'000);
  ASSERT_TRUE(search.descend());
  for (const ValueId weight : {1, 2}) EXPECT_EQ(search.schedule().history(weight).size(), 2);
}

TEST(LinkCalendar, HidesAFetchBehindReplays) {
  const Graph graph{.ops = {{.seconds = 1}, {.seconds = 1}, {.seconds = 1}}};
  std::vector<LinkCalendar::Booking> bookings;
  EXPECT_NEAR(
      LinkCalendar(graph, {0, 0, 0}).book_fetch(0, op_start(2, 2), 5, bookings).stall_seconds, 3,
      1e-9);
  EXPECT_NEAR(
      LinkCalendar(graph, {0, 1, 1}).book_fetch(0, op_start(2, 2), 5, bookings).stall_seconds, 1,
      1e-9);
}

TEST(LevelTree, AgreesWithAPlainArray) {
  std::mt19937 random(3);
  std::vector<std::int64_t> levels(37, 5);
  LevelTree tree(levels);
  for (int round = 0; round < 500; ++round) {
    const auto first = static_cast<std::int32_t>(random() % 38);
    const auto end = first + static_cast<std::int32_t>(random() % (38 - first));
    const std::int64_t bytes = levels[random() % 37];
    std::int32_t first_above = first;
    while (first_above < end && levels[first_above] <= bytes) ++first_above;
    std::int32_t last_above = end - 1;
    while (last_above >= first && levels[last_above] <= bytes) --last_above;
    ASSERT_EQ(tree.first_above(first, end, bytes), first_above);
    ASSERT_EQ(tree.last_above(first, end, bytes), last_above);
    tree.add(first, end, round % 7);
    for (std::int32_t slot = first; slot < end; ++slot) levels[slot] += round % 7;
  }
}

TEST(Planner, ReturnsNothingOnceStoppedAndIsUnchangedUntilThen) {
  const Problem problem{chain(12, 100), {}, {600}};
  std::stop_source source;
  EXPECT_EQ(make_plan(problem, Effort::kFull, source.get_token()), planned(problem));
  source.request_stop();
  EXPECT_FALSE(make_plan(problem, Effort::kFull, source.get_token()));
  EXPECT_FALSE(make_plan(problem, Effort::kQuick, source.get_token()));
}

TEST(Planner, EveryPhaseHeedsAStop) {
  const Problem problem{chain(12, 100), {}, {600}};
  const Plan plan = planned(problem);
  std::stop_source source;
  const std::stop_token stop = source.get_token();
  const Outlook outlook(problem, stop);
  LocalSearch search(outlook, 0, 1'000'000);
  ASSERT_TRUE(search.descend());
  source.request_stop();
  EXPECT_THROW(validate(problem.graph, stop), Stopped);
  EXPECT_THROW(Schedule(problem, stop), Stopped);
  EXPECT_THROW(least_extra_seconds(outlook), Stopped);
  EXPECT_THROW(Outlook(problem, stop), Stopped);
  EXPECT_THROW(walk(outlook, {}), Stopped);
  EXPECT_THROW(lower(problem, search.schedule().bookmarked(), stop), Stopped);
  EXPECT_THROW(check_plan(problem, plan, stop), Stopped);
  EXPECT_THROW(simulate(problem, plan, nullptr, stop), Stopped);
  EXPECT_THROW(search.anneal(100, 1000, 1), Stopped);
}

TEST(Planner, NamesWhatIsWrongWithAGraph) {
  Problem problem{chain(3, 100), {}, {1000}};
  problem.graph.ops[1].inputs = {3};
  EXPECT_THAT([&] { make_plan(problem); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("op 1 reads a value outside")));
}

}  // namespace
}  // namespace ebbtide::planner

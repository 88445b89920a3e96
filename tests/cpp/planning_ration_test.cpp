#include "runtime/plans/planning_ration.h"

#include <gtest/gtest.h>

namespace ebbtide::runtime {
namespace {

/// The share of a long run's time that planning gets, if it takes all that it is allowed.
double planning_share(bool are_steps_planned) {
  constexpr int kSteps = 10'000;
  constexpr double kSearchSeconds = 20;
  PlanningRation ration;
  double planning_seconds = 0;
  for (int step = 0; step < kSteps; ++step) {
    if (ration.allows_search(false)) {
      ration.note_search(kSearchSeconds);
      planning_seconds += kSearchSeconds;
    }
    ration.note_step(1, are_steps_planned);
  }
  return planning_seconds / kSteps;
}

TEST(PlanningRation, FollowsTheTimeThatPlansSave) {
  EXPECT_NEAR(planning_share(true), 0.15, 0.005);
  EXPECT_NEAR(planning_share(false), 0.02, 0.005);
}

TEST(PlanningRation, StopsGuessingUntilAStepComesAgain) {
  PlanningRation ration;
  ration.note_guess();
  EXPECT_TRUE(ration.allows_search(true));
  ration.note_guess();
  EXPECT_FALSE(ration.allows_search(true));
  EXPECT_TRUE(ration.allows_search(false));
  ration.note_recurrence();
  EXPECT_TRUE(ration.allows_search(true));
}

}  // namespace
}  // namespace ebbtide::runtime

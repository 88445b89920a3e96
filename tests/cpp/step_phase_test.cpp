#include "torch_ext/step/step_phase.h"

#include <gtest/gtest.h>

#include <initializer_list>

namespace ebbtide::torch_ext {
namespace {

using enum StepEvent;

StepPhase after(std::initializer_list<StepEvent> events) {
  StepPhase phase = StepPhase::kClosed;
  for (const StepEvent event : events) phase = next_phase(phase, event);
  return phase;
}

TEST(StepPhase, OnlyOpeningLeavesAClosedStep) {
  EXPECT_EQ(after({kBackward, kBackwardWithGraph, kDropGraph, kFail, kClose}), StepPhase::kClosed);
  EXPECT_EQ(after({kOpen, kFail, kClose, kOpen}), StepPhase::kForward);
}

TEST(StepPhase, ABackwardThatBuildsAGraphLetsLaterCallsJoin) {
  EXPECT_FALSE(ends_at_next_call(after({kOpen, kBackwardWithGraph})));
  EXPECT_TRUE(has_run_backward(after({kOpen, kBackwardWithGraph, kDropGraph})));
  EXPECT_TRUE(ends_at_next_call(after({kOpen, kBackward, kBackwardWithGraph})));
}

TEST(StepPhase, ADroppedGraphTeachesNothingUnlessAnotherIsUsed) {
  EXPECT_TRUE(ends_at_next_call(after({kOpen, kDropGraph})));
  EXPECT_FALSE(has_run_backward(after({kOpen, kDropGraph})));
  EXPECT_TRUE(has_run_backward(after({kOpen, kDropGraph, kBackward})));
}

TEST(StepPhase, AFailureLastsUntilTheStepCloses) {
  EXPECT_EQ(after({kOpen, kFail, kBackward, kDropGraph, kOpen}), StepPhase::kFailed);
  EXPECT_FALSE(has_run_backward(after({kOpen, kBackward, kFail})));
}

}  // namespace
}  // namespace ebbtide::torch_ext

#include "runtime/execute/watch_mode.h"

#include <gtest/gtest.h>

namespace ebbtide::runtime {
namespace {

constexpr std::int64_t kAllowanceBytes = 100;
constexpr Stats kAsPlanned{.peak_bytes = 500, .predicted_peak_bytes = 500, .kept_bytes = 100};

/// Returns whether the step was watched.
bool run_step(WatchMode& watch, std::int64_t input_bytes, const Stats& stats = kAsPlanned) {
  watch.start_if_safe(input_bytes, 0);
  const bool was_watched = watch.is_on();
  watch.end_step(true, stats);
  return was_watched;
}

TEST(WatchMode, BeginsAfterAPlannedStepAndCoversSmallerInputs) {
  WatchMode watch(kAllowanceBytes);
  EXPECT_FALSE(run_step(watch, 10, {.peak_bytes = 500}));
  EXPECT_FALSE(run_step(watch, 10));
  EXPECT_TRUE(run_step(watch, 10));
  EXPECT_TRUE(run_step(watch, 5));
  EXPECT_FALSE(run_step(watch, 11));
  EXPECT_TRUE(run_step(watch, 11));
}

TEST(WatchMode, AStepAboveItsPredictionIsRecordedNextTime) {
  WatchMode watch(kAllowanceBytes);
  run_step(watch, 0);
  EXPECT_TRUE(run_step(watch, 0, {.peak_bytes = 501, .predicted_peak_bytes = 500}));
  EXPECT_FALSE(run_step(watch, 0));
}

TEST(WatchMode, EndsForGoodOnceAStepSavesMoreThanTheAllowance) {
  WatchMode watch(kAllowanceBytes);
  run_step(watch, 0);
  watch.start_if_safe(0, 0);
  watch.note_kept(kAllowanceBytes);
  EXPECT_TRUE(watch.is_on());
  watch.note_kept(kAllowanceBytes + 1);
  EXPECT_FALSE(watch.is_on());
  EXPECT_TRUE(watch.has_begun());
  watch.end_step(true, kAsPlanned);
  EXPECT_FALSE(run_step(watch, 0));
}

}  // namespace
}  // namespace ebbtide::runtime

#include "runtime/execute/coasting.h"

#include <gtest/gtest.h>

namespace ebbtide::runtime {
namespace {

constexpr std::int64_t kAllowanceBytes = 100;
constexpr Stats kAsPlanned{.peak_bytes = 500, .predicted_peak_bytes = 500, .kept_bytes = 100};

/// Returns whether the step coasted.
bool run_step(Coasting& coasting, std::int64_t input_bytes, const Stats& stats = kAsPlanned) {
  coasting.start_if_safe(input_bytes, 0);
  const bool has_coasted = coasting.is_on();
  coasting.end_step(true, stats);
  return has_coasted;
}

TEST(Coasting, BeginsAfterAPlannedStepAndCoversSmallerInputs) {
  Coasting coasting(kAllowanceBytes);
  EXPECT_FALSE(run_step(coasting, 10, {.peak_bytes = 500}));
  EXPECT_FALSE(run_step(coasting, 10));
  EXPECT_TRUE(run_step(coasting, 10));
  EXPECT_TRUE(run_step(coasting, 5));
  EXPECT_FALSE(run_step(coasting, 11));
  EXPECT_TRUE(run_step(coasting, 11));
}

TEST(Coasting, AStepAboveItsPredictionIsRecordedNextTime) {
  Coasting coasting(kAllowanceBytes);
  run_step(coasting, 0);
  EXPECT_TRUE(run_step(coasting, 0, {.peak_bytes = 501, .predicted_peak_bytes = 500}));
  EXPECT_FALSE(run_step(coasting, 0));
}

TEST(Coasting, EndsForGoodOnceAStepSavesMoreThanTheAllowance) {
  Coasting coasting(kAllowanceBytes);
  run_step(coasting, 0);
  coasting.start_if_safe(0, 0);
  coasting.note_kept(kAllowanceBytes);
  EXPECT_TRUE(coasting.is_on());
  coasting.note_kept(kAllowanceBytes + 1);
  EXPECT_FALSE(coasting.is_on());
  EXPECT_TRUE(coasting.has_begun());
  coasting.end_step(true, kAsPlanned);
  EXPECT_FALSE(run_step(coasting, 0));
}

}  // namespace
}  // namespace ebbtide::runtime

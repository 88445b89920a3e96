#pragma once

#include <cstdint>

#include "planner/planner.h"
#include "runtime/plan_cache.h"
#include "runtime/residency.h"

namespace ebbtide::runtime {

/// Makes the plan for a known step when the open step is about to follow it.
class PlanSource {
 public:
  PlanSource(Residency& residency, planner::Limits limits, Warn warn)
      : residency_(residency), limits_(limits), warn_(std::move(warn)) {}

  /// Whether the step has been planned for about this much memory in use at its opening.
  [[nodiscard]] bool is_up_to_date(const KnownStep& step, std::int64_t opening_bytes) const;
  /// Leaves the step without a plan if none fits.
  void plan(KnownStep& step, std::int64_t opening_bytes, planner::Effort effort);

  [[nodiscard]] std::int64_t plans_made() const { return plans_made_; }

 private:
  Residency& residency_;
  planner::Limits limits_;
  Warn warn_;
  std::int64_t plans_made_ = 0;
};

}  // namespace ebbtide::runtime

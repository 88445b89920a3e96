#pragma once

#include <cstdint>

#include "planner/planner.h"
#include "runtime/plan_cache.h"
#include "runtime/residency.h"

namespace ebbtide::runtime {

/// Makes the plan for a known step when the open step is about to follow it.
class PlanSource {
 public:
  PlanSource(const Device& device, Residency& residency, planner::Limits limits, Warn warn)
      : device_(device), residency_(residency), limits_(limits), warn_(std::move(warn)) {}

  /// Whether the step has been planned for about this much memory in use at its opening.
  [[nodiscard]] bool is_up_to_date(const KnownStep& step, std::int64_t opening_bytes) const;
  /// Leaves the step without a plan if none fits.
  void plan(KnownStep& step, std::int64_t opening_bytes, planner::Effort effort);
  /// Once the step's warm times are in, plans it again for those and for the stalls seen.
  void tune(KnownStep& step);

  [[nodiscard]] std::int64_t plans_made() const { return plans_made_; }

 private:
  /// What a plan may use. The budget keeper leaves room for one rounding, and must find it free.
  [[nodiscard]] std::int64_t aim_bytes() const {
    return device_.headroom().aim_bytes(limits_.device_bytes, 2);
  }

  [[nodiscard]] planner::DeviceProfile profile(const KnownStep& step) const;
  void search(KnownStep& step, planner::Effort effort);

  const Device& device_;
  Residency& residency_;
  planner::Limits limits_;
  Warn warn_;
  std::int64_t plans_made_ = 0;
};

}  // namespace ebbtide::runtime

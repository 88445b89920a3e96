#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "planner/planner.h"
#include "planner/saved_plan.h"
#include "runtime/plans/plan_cache.h"
#include "runtime/values/residency.h"

namespace ebbtide::runtime {

/// Told of each new plan, and of the problem that it is for.
using NotePlan = std::function<void(const planner::Problem&, const planner::Plan&)>;

/// Makes the plan for a known step when the open step is about to follow it.
class PlanSource {
 public:
  /// `saved` may be null.
  PlanSource(const Device& device, Residency& residency, planner::Limits limits,
             std::shared_ptr<const planner::SavedPlan> saved, Warn warn, NotePlan note_plan)
      : device_(device),
        residency_(residency),
        limits_(limits),
        saved_(std::move(saved)),
        warn_(std::move(warn)),
        note_plan_(std::move(note_plan)) {}

  /// Whether the step has been planned for about this much memory in use at its opening.
  [[nodiscard]] bool is_up_to_date(const KnownStep& step, std::int64_t opening_bytes) const;
  /// Leaves the step without a plan if none fits.
  void plan(KnownStep& step, std::int64_t opening_bytes, planner::Effort effort);
  /// Once the step's warm times are in, plans it again for those and for the stalls seen.
  void tune(KnownStep& step);

  [[nodiscard]] std::int64_t plans_made() const { return plans_made_; }
  /// In all.
  [[nodiscard]] double planning_seconds() const { return planning_seconds_; }

 private:
  /// What a plan may use. The budget keeper leaves room for one rounding, and must find it free.
  [[nodiscard]] std::int64_t aim_bytes() const {
    return device_.headroom().aim_bytes(limits_.device_bytes, 2);
  }

  [[nodiscard]] planner::DeviceProfile profile(const KnownStep& step) const;
  bool adopt_saved_plan(KnownStep& step);
  void search(KnownStep& step, planner::Effort effort);

  const Device& device_;
  Residency& residency_;
  planner::Limits limits_;
  std::shared_ptr<const planner::SavedPlan> saved_;
  Warn warn_;
  NotePlan note_plan_;
  std::int64_t plans_made_ = 0;
  double planning_seconds_ = 0;
  bool has_tried_saved_plan_ = false;
};

}  // namespace ebbtide::runtime

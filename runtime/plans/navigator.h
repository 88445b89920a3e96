#pragma once

#include <cstdint>

#include "runtime/execute/follower.h"
#include "runtime/plans/plan_cache.h"
#include "runtime/plans/plan_source.h"

namespace ebbtide::runtime {

/// Picks the plan that the open step follows, leaves it when the step goes another way, and
/// decides what is remembered of the step.
class Navigator {
 public:
  struct Outcome {
    /// It ran a backward, and did not fail. Any other step teaches nothing.
    bool is_complete = false;
    bool has_evicted = false;
    std::int64_t peak_bytes = 0;
  };

  Navigator(Follower& follower, PlanSource source)
      : follower_(follower), source_(std::move(source)) {}

  void begin_step(std::int64_t opening_bytes);
  /// Runs the plan's actions for this op, if the op is the one that the plan expects.
  void before_op(planner::OpId op, std::uint64_t hash);
  void note_outputs(planner::OpId op, const OpSignature& signature);
  /// Takes up the plan that suits the first `op_count` ops best, making it if need be.
  void choose_plan(planner::OpId op_count);
  /// The online policy had to act.
  void note_intervention() { has_intervened_ = true; }
  void leave_plan();
  void end_step(Recording recording, const Outcome& outcome, const ReadTimes& read_times);

  [[nodiscard]] std::int64_t opening_bytes() const { return opening_bytes_; }
  [[nodiscard]] const PlanCache& cache() const { return cache_; }
  [[nodiscard]] std::int64_t plans_made() const { return source_.plans_made(); }
  [[nodiscard]] double planning_seconds() const { return source_.planning_seconds(); }
  /// Null if the step follows none.
  [[nodiscard]] const planner::Plan* plan() const;
  /// The step has no plan, or one that waits to be tuned to its times.
  [[nodiscard]] bool wants_times() const;
  /// 0 without a plan.
  [[nodiscard]] std::int64_t predicted_peak_bytes() const;

 private:
  Follower& follower_;
  PlanSource source_;
  PlanCache cache_;
  /// It may have no plan: then none fits, and the online policy runs the step.
  KnownStep* chosen_ = nullptr;
  std::int64_t opening_bytes_ = 0;
  int plans_tried_ = 0;
  bool has_intervened_ = false;
  bool has_started_late_ = false;
  bool is_too_late_ = false;
};

}  // namespace ebbtide::runtime

#pragma once

#include <vector>

#include "planner/plan.h"
#include "runtime/execute/online_policy.h"
#include "runtime/record/recorder.h"

namespace ebbtide::runtime {

/// Carries out a plan. Every action is advice: one that does not suit the state of things is
/// skipped, so a plan that is wrong for the step can cost time but never a value.
class Follower {
 public:
  Follower(Residency& residency, OnlinePolicy& policy, Recorder& recorder)
      : residency_(residency), policy_(policy), recorder_(recorder) {}

  /// A step can take up a plan for as long as that plan would only have evicted.
  static bool can_start(const planner::Plan& plan, planner::OpId before_op);
  /// The plan must outlive the following.
  void start(const planner::Plan& plan, planner::ValueId value_count);
  void stop();
  [[nodiscard]] bool is_following() const { return plan_ != nullptr; }
  [[nodiscard]] bool has_acted() const { return next_action_ > 0; }

  /// Call for each value that joins the graph.
  void welcome(Value& value);
  /// Runs the actions that come before this op.
  void advance(planner::OpId before_op);

 private:
  void replay(planner::OpId op, bool in_place);
  void free(Value& value);

  Residency& residency_;
  OnlinePolicy& policy_;
  Recorder& recorder_;
  const planner::Plan* plan_ = nullptr;
  std::vector<bool> is_held_;
  std::size_t next_action_ = 0;
};

}  // namespace ebbtide::runtime

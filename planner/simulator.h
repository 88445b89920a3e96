// Times a plan on one compute stream and two first-in, first-out copy lanes.
#pragma once

#include "planner/plan.h"

namespace ebbtide::planner {

struct Timing {
  double step_seconds = 0;
  /// Beyond the program's own ops.
  double extra_seconds = 0;
  double replay_seconds = 0;
  /// How long the compute stream waited for copies.
  double stall_seconds = 0;
};

/// The plan must pass check_plan.
Timing simulate(const Problem& problem, const Plan& plan);

}  // namespace ebbtide::planner

// From a recording to a compiled plan. It touches nothing of the engine's, so any thread can run
// it.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>

#include "planner/planner.h"
#include "runtime/execute/program.h"
#include "runtime/record/recording.h"

namespace ebbtide::runtime {

struct PlanRequest {
  std::shared_ptr<const Recording> recording;
  /// Of that recording. Its device limit is the budget.
  planner::Problem problem;
  /// The plan stays this margin below this level if it can, and otherwise inside the budget.
  std::int64_t aim_bytes = 0;
  std::int64_t margin_bytes = 0;
  planner::Effort effort = planner::Effort::kQuick;
  /// When a plan is tuned: the one in use, and how long its steps have waited for copies.
  std::shared_ptr<const Program> present;
  double stall_seconds = 0;
};

struct PlanAnswer {
  /// Null if no plan was found.
  std::shared_ptr<const Program> program;
  planner::Problem problem;
  /// How much slower than the request's rate the stalls have shown the link to be.
  double link_slowdown = 1;
  /// Empty, unless the recording or the planner has broken its own rules.
  std::string fault;
};

/// Returns early once `stop` is requested; the answer is then of no use.
PlanAnswer search_for_plan(PlanRequest request, const std::stop_token& stop);

}  // namespace ebbtide::runtime

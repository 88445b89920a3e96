#include "planner/report/plan_line.h"

#include <ebbtide/bytes.h>

#include <cmath>

#include "planner/planner.h"

namespace ebbtide::planner {

std::string plan_line(const Problem& problem, const Plan& plan) {
  std::int64_t replays = 0;
  std::int64_t offloaded_bytes = 0;
  for (const Action& action : plan.actions) {
    if (action.kind == ActionKind::kReplay || action.kind == ActionKind::kReplayInPlace) ++replays;
    if (action.kind == ActionKind::kCopyOut) {
      offloaded_bytes += problem.graph.values[action.target].bytes;
    }
  }
  const double plain_seconds = problem.graph.seconds();
  const double extra_share = plain_seconds > 0 ? plan.extra_seconds / plain_seconds : 0;
  return "planned a step of " + std::to_string(problem.graph.op_count()) + " ops for a budget of " +
         format_bytes(problem.limits.device_bytes) + ": it recomputes " + std::to_string(replays) +
         " ops and offloads " + format_bytes(offloaded_bytes) + "; predicted peak " +
         format_bytes(plan.peak_bytes) + " (plain " + format_bytes(plain_peak_bytes(problem)) +
         "), extra time " + std::to_string(std::lround(100 * extra_share)) + "%";
}

}  // namespace ebbtide::planner

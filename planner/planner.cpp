#include "planner/planner.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "planner/plan_check.h"
#include "planner/search/local_search.h"
#include "planner/search/lowering.h"
#include "planner/search/min_cut.h"
#include "planner/side_by_side.h"
#include "planner/simulator.h"
#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

constexpr std::int64_t kTrialsPerValue = 400;
constexpr std::int64_t kMostTrials = 200'000;
// In a small graph one wrong choice is a large share of the step, and a start costs little.
constexpr OpId kOpsOverAllStarts = 1024;
constexpr OpId kMostStarts = 16;

Plan checked_plan(const Problem& problem, const std::vector<History>& histories,
                  const std::stop_token& stop) {
  Plan plan = lower(problem, histories, stop);
  const std::string fault = assess(problem, plan, stop);
  if (!fault.empty()) throw std::logic_error("make_plan: invalid plan, " + fault);
  return plan;
}

std::optional<Plan> search(const Problem& problem, Effort effort, std::size_t start,
                           const std::stop_token& stop) {
  LocalSearch search(problem, start, stop);
  if (start % 2 == 1 && problem.limits.recompute) {
    search.start_from(cheapest_ops_to_replay(search.schedule()));
  }
  const bool fits = search.descend();
  std::optional<Plan> descended;
  if (fits) descended = checked_plan(problem, search.schedule().bookmarked(), stop);
  if (fits && effort == Effort::kQuick) return descended;

  // Each further pair of starts is hotter.
  const std::size_t pair = start / 2;
  search.anneal(kTrialsPerValue, kMostTrials, 1 + static_cast<double>(pair * pair));
  if (!search.has_fit() && !search.descend()) return std::nullopt;
  // The search's own clock is rough about copies, so the simulator chooses.
  Plan annealed = checked_plan(problem, search.schedule().bookmarked(), stop);
  if (descended && descended->step_seconds <= annealed.step_seconds) return descended;
  return annealed;
}

std::int64_t peak_bytes_of(const Problem& problem, const std::stop_token& stop) {
  if (problem.graph.ops.empty()) return 0;
  const Schedule plain(problem, stop);
  return plain.device().level_bytes(plain.device().highest_stage(0, problem.graph.op_count() - 1));
}

std::optional<Plan> best_plan(const Problem& problem, Effort effort, const std::stop_token& stop) {
  validate(problem.graph, stop);
  if (!(problem.device.link_bytes_per_second > 0)) {
    throw std::invalid_argument("make_plan: link_bytes_per_second must be positive");
  }
  if (peak_bytes_of(problem, stop) <= problem.limits.device_bytes) {
    return search(problem, Effort::kQuick, 0, stop);
  }
  const OpId starts = std::clamp(kOpsOverAllStarts / problem.graph.op_count(), 2, kMostStarts);
  std::vector<std::optional<Plan>> plans(effort == Effort::kQuick ? 1 : starts);
  double least_seconds = 0;
  side_by_side(plans.size(), [&](std::size_t start) {
    plans[start] = search(problem, effort, start, stop);
    if (start == 0) least_seconds = least_extra_seconds(Schedule(problem, stop));
  });
  std::optional<Plan> best;
  for (std::optional<Plan>& plan : plans) {
    if (plan && (!best || plan->step_seconds < best->step_seconds)) best = std::move(plan);
  }
  if (best) best->least_extra_seconds = least_seconds;
  return best;
}

}  // namespace

std::string assess(const Problem& problem, Plan& plan, const std::stop_token& stop) {
  const Verdict verdict = check_plan(problem, plan, stop);
  if (!verdict.fault.empty()) return verdict.fault;
  plan.peak_bytes = verdict.peak_bytes;
  plan.host_peak_bytes = verdict.host_peak_bytes;
  const Timing timing = simulate(problem, plan, nullptr, stop);
  plan.step_seconds = timing.step_seconds;
  plan.extra_seconds = timing.extra_seconds;
  return "";
}

std::int64_t plain_peak_bytes(const Problem& problem) {
  return peak_bytes_of(problem, {});
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a stop token is passed by value.
std::optional<Plan> make_plan(const Problem& problem, Effort effort, std::stop_token stop) {
  try {
    return best_plan(problem, effort, stop);
  } catch (const Stopped&) {
    return std::nullopt;
  }
}

}  // namespace ebbtide::planner

#include "planner/planner.h"

#include <oneapi/tbb/parallel_for.h>

#include <stdexcept>
#include <vector>

#include "planner/plan_check.h"
#include "planner/search/local_search.h"
#include "planner/search/lowering.h"
#include "planner/search/min_cut.h"
#include "planner/simulator.h"

namespace ebbtide::planner {
namespace {

constexpr std::int64_t kTrialsPerValue = 400;
constexpr std::int64_t kMostTrials = 200'000;

Plan checked_plan(const Problem& problem, const std::vector<History>& histories) {
  Plan plan = lower(problem, histories);
  const Verdict verdict = check_plan(problem, plan);
  if (!verdict.fault.empty()) throw std::logic_error("make_plan: invalid plan, " + verdict.fault);
  plan.peak_bytes = verdict.peak_bytes;
  plan.host_peak_bytes = verdict.host_peak_bytes;
  plan.step_seconds = simulate(problem, plan).step_seconds;
  return plan;
}

std::optional<Plan> search(const Problem& problem, Effort effort, std::size_t start) {
  LocalSearch search(problem, start);
  if (start % 2 == 1 && problem.limits.recompute) {
    search.start_from(cheapest_ops_to_replay(search.schedule()));
  }
  const bool fits = search.descend();
  std::optional<Plan> descended;
  if (fits) descended = checked_plan(problem, search.schedule().bookmarked());
  if (fits && effort == Effort::kQuick) return descended;

  search.anneal(kTrialsPerValue, kMostTrials);
  if (!search.has_fit() && !search.descend()) return std::nullopt;
  // The search's own clock is rough about copies, so the simulator chooses.
  Plan annealed = checked_plan(problem, search.schedule().bookmarked());
  if (descended && descended->step_seconds <= annealed.step_seconds) return descended;
  return annealed;
}

}  // namespace

std::int64_t plain_peak_bytes(const Problem& problem) {
  if (problem.graph.ops.empty()) return 0;
  const Schedule plain(problem);
  return plain.device().level_bytes(plain.device().highest_stage(0, problem.graph.op_count() - 1));
}

std::optional<Plan> make_plan(const Problem& problem, Effort effort) {
  validate(problem.graph);
  if (!(problem.device.link_bytes_per_second > 0)) {
    throw std::invalid_argument("make_plan: link_bytes_per_second must be positive");
  }
  if (plain_peak_bytes(problem) <= problem.limits.device_bytes) {
    return search(problem, Effort::kQuick, 0);
  }
  std::vector<std::optional<Plan>> plans(effort == Effort::kQuick ? 1 : 2);
  tbb::parallel_for(std::size_t{0}, plans.size(),
                    [&](std::size_t start) { plans[start] = search(problem, effort, start); });
  std::optional<Plan> best;
  for (std::optional<Plan>& plan : plans) {
    if (plan && (!best || plan->step_seconds < best->step_seconds)) best = std::move(plan);
  }
  return best;
}

}  // namespace ebbtide::planner

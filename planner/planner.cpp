#include "planner/planner.h"

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "planner/offline/floor.h"
#include "planner/plan_check.h"
#include "planner/search/checked_plan.h"
#include "planner/search/local_search.h"
#include "planner/search/min_cut.h"
#include "planner/search/walk.h"
#include "planner/search/walks.h"
#include "planner/side_by_side.h"
#include "planner/simulator.h"
#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

constexpr std::int64_t kTrialsPerValue = 400;
constexpr std::int64_t kMostTrials = 200'000;
// In a small graph one wrong choice is a large share of the step, and a start costs little.
constexpr OpId kOpsOverAllStarts = 1024;
constexpr OpId kKindsOfStart = 3;
constexpr OpId kMostStarts = 16;
// Larger graphs get walks alone.
constexpr OpId kMostOpsToDescend = 8000;
constexpr OpId kMostOpsToAnneal = 50'000;

/// The starts take turns: from the plain step, from a minimum cut, and from the best walk.
std::optional<Plan> search(const Outlook& outlook, Effort effort, std::size_t start,
                           const Walks& walks) {
  LocalSearch search(outlook, start);
  if (start % kKindsOfStart == 1 && outlook.problem.limits.recompute) {
    search.start_from(cheapest_ops_to_replay(outlook));
  } else if (start % kKindsOfStart == 2 && !walks.start.empty()) {
    search.start_from(walks.start);
  }
  std::optional<Plan> best;
  if (search.descend()) best = checked_plan(outlook, search.schedule().bookmarked());
  if (effort == Effort::kQuick && (best || walks.best)) return best;

  // Each further round of starts is hotter.
  const std::size_t round = start / kKindsOfStart;
  search.anneal(kTrialsPerValue, kMostTrials, 1 + static_cast<double>(round * round));
  if (search.has_fit() || search.descend()) {
    keep_faster(best, checked_plan(outlook, search.schedule().bookmarked()));
  }
  return best;
}

std::size_t count_starts(OpId ops, Effort effort, bool has_plan) {
  if (effort == Effort::kQuick)
    return ops <= (has_plan ? kMostOpsToDescend : kMostOpsToAnneal) ? 1 : 0;
  return ops <= kMostOpsToAnneal ? std::clamp(kOpsOverAllStarts / ops, kKindsOfStart, kMostStarts)
                                 : 0;
}

std::optional<Plan> best_plan(const Problem& problem, Effort effort, std::stop_token stop) {
  const Graph& graph = problem.graph;
  validate(graph, stop);
  if (!(problem.device.link_bytes_per_second > 0)) {
    throw std::invalid_argument("make_plan: link_bytes_per_second must be positive");
  }
  if (graph.op_count() > kMostOps) {
    throw std::invalid_argument("make_plan: a step may have at most " + std::to_string(kMostOps) +
                                " ops");
  }
  const auto fits = [&](std::int64_t bytes) { return bytes <= problem.limits.device_bytes; };
  if (!std::ranges::all_of(floor_levels(graph, stop), fits)) return std::nullopt;
  const Outlook outlook(problem, std::move(stop));
  if (std::ranges::all_of(outlook.plain_level_bytes, fits)) {
    // A walk with room to spare offloads only what must wait on the host.
    const bool must_offload =
        std::ranges::count(graph.values, Placement::kHost, &Value::placement) > 0;
    const WalkResult placed =
        must_offload ? walk(outlook, {.holds_checkpoints = false}) : WalkResult();
    return checked_plan(outlook, placed.histories ? *placed.histories : outlook.plain);
  }

  Walks walks = walk_with_each_policy(outlook, effort);
  std::vector<std::optional<Plan>> plans(
      count_starts(graph.op_count(), effort, walks.best.has_value()));
  double least_seconds = 0;
  side_by_side(plans.size() + 1, [&](std::size_t start) {
    if (start < plans.size()) {
      plans[start] = search(outlook, effort, start, walks);
    } else if (walks.best) {
      least_seconds = least_extra_seconds(outlook);
    }
  });
  std::optional<Plan> best;
  for (std::optional<Plan>& plan : plans) keep_faster(best, std::move(plan));
  // The bound is not worked out for a problem that may have no plan.
  if (best && !walks.best) least_seconds = least_extra_seconds(outlook);
  keep_faster(best, std::move(walks.best));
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
  if (problem.graph.ops.empty()) return 0;
  return std::ranges::max(plain_levels(problem.graph, plain_histories(problem, {}), {}));
}

std::optional<Plan> make_plan(const Problem& problem, Effort effort, std::stop_token stop) {
  try {
    return best_plan(problem, effort, std::move(stop));
  } catch (const Stopped&) {
    return std::nullopt;
  }
}

}  // namespace ebbtide::planner

#include "planner/planner.h"

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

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
// A larger graph gets walks alone from a quick effort, and one descent besides from a full one.
constexpr OpId kMostOpsToAnneal = 8000;
// A larger graph gets walks alone.
constexpr OpId kMostOpsToDescend = 50'000;

/// Near the floor and along a chain replays multiply, and every move takes long to try. So each
/// phase of a search stops at this much work, and sooner if a plan is at hand and is waited for.
std::int64_t work_per_phase(OpId ops, bool is_hurried) {
  constexpr std::int64_t kLeastWork = 300'000;
  return is_hurried ? std::min<std::int64_t>(kLeastWork + 1000 * std::int64_t{ops}, 3'000'000)
                    : std::min<std::int64_t>(kLeastWork + 2500 * std::int64_t{ops}, 10'000'000);
}

/// The starts take turns: from the plain step, from a minimum cut, and from the best walk.
std::optional<Plan> search(const Outlook& outlook, Effort effort, std::size_t start,
                           const Walks& walks) {
  const OpId ops = outlook.problem.graph.op_count();
  LocalSearch search(outlook, start, work_per_phase(ops, effort == Effort::kQuick && walks.best));
  if (start % kKindsOfStart == 1 && outlook.problem.limits.recompute) {
    search.start_from(cheapest_ops_to_replay(outlook));
  } else if (start % kKindsOfStart == 2 && !walks.start.empty()) {
    search.start_from(walks.start);
  }
  std::optional<Plan> best;
  if (search.descend()) best = checked_plan(outlook, search.schedule().bookmarked());
  if ((effort == Effort::kQuick || ops > kMostOpsToAnneal) && (best || walks.best)) return best;

  // Each further round of starts is hotter.
  const std::size_t round = start / kKindsOfStart;
  search.anneal(kTrialsPerValue, kMostTrials, 1 + static_cast<double>(round * round));
  if (search.has_fit() || search.descend()) {
    keep_faster(best, checked_plan(outlook, search.schedule().bookmarked()));
  }
  return best;
}

std::size_t count_starts(OpId ops, Effort effort, bool has_plan) {
  if (ops > kMostOpsToDescend) return 0;
  if (ops > kMostOpsToAnneal) return effort == Effort::kQuick && has_plan ? 0 : 1;
  return effort == Effort::kQuick ? 1
                                  : std::clamp(kOpsOverAllStarts / ops, kKindsOfStart, kMostStarts);
}

std::optional<Plan> best_plan(const Problem& problem, Effort effort, std::stop_token stop) {
  const Graph& graph = problem.graph;
  validate(graph, stop);
  if (!(problem.device.link_bytes_per_second > 0)) {
    throw std::invalid_argument("make_plan: link_bytes_per_second must be positive");
  }
  if (graph.op_count() > kMostPlannedOps) {
    throw std::invalid_argument("make_plan: a step may have at most " +
                                std::to_string(kMostPlannedOps) + " ops");
  }
  const auto fits = [&](std::int64_t bytes) { return bytes <= problem.limits.device_bytes; };
  const Outlook outlook(problem, std::move(stop));
  if (!std::ranges::all_of(least_levels(problem, outlook.plain, outlook.stop), fits))
    return std::nullopt;
  if (std::ranges::all_of(outlook.plain_level_bytes, fits)) {
    // A walk with room to spare offloads only what must wait on the host.
    const bool must_offload =
        std::ranges::count(graph.values, Placement::kHost, &Value::placement) > 0;
    const WalkResult placed =
        must_offload ? walk(outlook, {.holds_checkpoints = false}) : WalkResult();
    return checked_plan(outlook, placed.histories ? *placed.histories : outlook.plain);
  }

  Walks walks = walk_with_each_policy(
      outlook, effort, effort == Effort::kFull && graph.op_count() <= kMostOpsToDescend);
  std::vector<std::optional<Plan>> plans(
      count_starts(graph.op_count(), effort, walks.best.has_value()));
  double least_seconds = 0;
  side_by_side(plans.size() + 1, [&](std::size_t start) {
    if (start < plans.size()) {
      // A single descent of a large graph may not get far, so it starts from a schedule that fits.
      const bool is_from_walk = graph.op_count() > kMostOpsToAnneal && !walks.start.empty();
      plans[start] = search(outlook, effort, is_from_walk ? kKindsOfStart - 1 : start, walks);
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

#include "runtime/plan_source.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string_view>

#include "runtime/scope_exit.h"

namespace ebbtide::runtime {
namespace {

// A plan leaves this share of the budget for what a recording cannot show, such as a few more
// bytes in use next time. Each failure adds as much again.
constexpr std::int64_t kMarginsPerBudget = 512;
// With this share of the budget to spare, a new plan would be noticeably faster.
constexpr std::int64_t kSparesPerBudget = 16;
// Refining the plan of a shorter step takes longer than it saves in thousands of steps.
constexpr double kShortestRefinedStepSeconds = 0.01;

void shift_background(planner::Graph& graph, std::int64_t bytes) {
  for (planner::Op& op : graph.ops) op.background_bytes += bytes;
}

/// A recording is mostly of a cold step. Repeated blocks run the same ops again, warm.
void take_warm_times(planner::Graph& graph) {
  std::map<std::pair<std::string_view, std::vector<std::int64_t>>, std::vector<planner::Op*>> alike;
  for (planner::Op& op : graph.ops) {
    if (op.inputs.empty()) continue;
    std::vector<std::int64_t> sizes;
    sizes.reserve(op.inputs.size() + op.outputs.size());
    for (const planner::ValueId id : op.inputs) sizes.push_back(graph.values[id].bytes);
    for (const planner::ValueId id : op.outputs) sizes.push_back(graph.values[id].bytes);
    alike[{op.name, std::move(sizes)}].push_back(&op);
  }
  for (auto& [key, ops] : alike) {
    const auto median = ops.begin() + (std::ssize(ops) - 1) / 2;
    std::ranges::nth_element(ops, median, {}, &planner::Op::seconds);
    const double seconds = (*median)->seconds;
    for (planner::Op* op : ops) op->seconds = seconds;
  }
}

}  // namespace

bool PlanSource::is_up_to_date(const KnownStep& step, std::int64_t opening_bytes) const {
  if (!step.planned_opening_bytes || step.planned_aim_bytes != aim_bytes()) return false;
  const std::int64_t growth_bytes = opening_bytes - *step.planned_opening_bytes;
  if (step.plan && step.plan->peak_bytes + growth_bytes > limits_.device_bytes) return false;
  return step.is_ample || -growth_bytes < limits_.device_bytes / kSparesPerBudget;
}

void PlanSource::plan(KnownStep& step, std::int64_t opening_bytes, planner::Effort effort) {
  planner::Problem problem{std::move(step.recording.graph), {}, limits_};
  const ScopeExit give_back([&] { step.recording.graph = std::move(problem.graph); });
  shift_background(problem.graph, opening_bytes - step.recording.opening_bytes);
  step.recording.opening_bytes = opening_bytes;
  step.planned_opening_bytes = opening_bytes;
  step.planned_aim_bytes = aim_bytes();
  step.plan.reset();
  HostPool* pool = residency_.host_pool();
  problem.limits.host_bytes = pool == nullptr ? 0 : pool->budget_bytes();
  if (pool != nullptr) {
    problem.device.link_bytes_per_second = residency_.transfer()->bytes_per_second();
    problem.device.is_link_duplex = residency_.transfer()->is_duplex();
  }

  try {
    planner::validate(problem.graph);
    take_warm_times(problem.graph);
    double step_seconds = 0;
    for (const planner::Op& op : problem.graph.ops) step_seconds += op.seconds;
    if (step_seconds < kShortestRefinedStepSeconds) effort = planner::Effort::kQuick;
    step.is_ample = planner::plain_peak_bytes(problem) <= aim_bytes();
    if (!step.is_ample) {
      problem.limits.device_bytes =
          aim_bytes() - (1 + step.failures) * (limits_.device_bytes / kMarginsPerBudget);
      step.plan = planner::make_plan(problem, effort);
      problem.limits.device_bytes = limits_.device_bytes;
    }
    if (!step.plan) step.plan = planner::make_plan(problem, effort);
  } catch (const std::logic_error& error) {
    // The online policy has carried this step before, so training goes on.
    warn_(std::string("this step runs without a plan, because of a fault in Ebbtide: ") +
          error.what());
  }
  if (!step.plan) return;
  ++plans_made_;
  if (pool != nullptr) pool->reserve(step.plan->host_peak_bytes);
}

}  // namespace ebbtide::runtime

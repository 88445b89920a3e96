#include "runtime/plans/plan_source.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "planner/simulator.h"
#include "runtime/support/scope_exit.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {
namespace {

// With this share of the budget to spare, a new plan would be noticeably faster.
constexpr std::int64_t kSparesPerBudget = 16;
// Refining the plan of a shorter step takes longer than it saves in thousands of steps.
constexpr double kShortestRefinedStepSeconds = 0.01;
// A shape that is one of many is tuned only once it has come this often.
constexpr std::int32_t kStepsBeforeTuningQuickPlan = 32;
constexpr double kLargestLinkSlowdown = 4;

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

/// The slowdown of the link at which the simulator stalls as long as the real steps did.
double explain_stalls(planner::Problem problem, const planner::Plan& plan, double stall_seconds) {
  constexpr double kNotch = 1.1;
  double slowdown = 1;
  while (slowdown * kNotch < kLargestLinkSlowdown) {
    problem.device.link_bytes_per_second /= kNotch;
    const planner::Timing timing = planner::simulate(problem, plan);
    // A stall of a thousandth of the step is the cost of asking.
    if (timing.stall_seconds + 1e-3 * timing.step_seconds > stall_seconds) break;
    slowdown *= kNotch;
  }
  return slowdown;
}

}  // namespace

bool PlanSource::is_up_to_date(const KnownStep& step, std::int64_t opening_bytes) const {
  if (!step.planned_opening_bytes || step.planned_aim_bytes != aim_bytes()) return false;
  const std::int64_t growth_bytes = opening_bytes - *step.planned_opening_bytes;
  if (step.plan && step.plan->peak_bytes + growth_bytes > limits_.device_bytes) return false;
  return step.is_ample || -growth_bytes < limits_.device_bytes / kSparesPerBudget;
}

planner::DeviceProfile PlanSource::profile(const KnownStep& step) const {
  TransferBackend* transfer = residency_.transfer();
  if (transfer == nullptr) return {};
  return {.link_bytes_per_second = transfer->bytes_per_second() / step.link_slowdown,
          .is_link_duplex = transfer->is_duplex()};
}

void PlanSource::plan(KnownStep& step, std::int64_t opening_bytes, planner::Effort effort) {
  shift_background(step.recording.graph, opening_bytes - step.recording.opening_bytes);
  step.recording.opening_bytes = opening_bytes;
  step.planned_opening_bytes = opening_bytes;
  step.planned_aim_bytes = aim_bytes();
  step.steps_before_timing.reset();
  step.warm_times = {};
  if (saved_ && step.failures == 0 && adopt_saved_plan(step)) return;
  const bool is_short = step.recording.graph.seconds() < kShortestRefinedStepSeconds;
  search(step, is_short ? planner::Effort::kQuick : effort);
  if (!step.plan) return;
  ++plans_made_;
  if (!step.is_ample && !is_short) {
    step.steps_before_timing = effort == planner::Effort::kQuick ? kStepsBeforeTuningQuickPlan : 0;
  }
  planner::Problem problem{std::move(step.recording.graph), profile(step), limits_};
  const ScopeExit give_back([&] { step.recording.graph = std::move(problem.graph); });
  note_plan_(problem, *step.plan);
}

bool PlanSource::adopt_saved_plan(KnownStep& step) {
  const bool is_first_try = !std::exchange(has_tried_saved_plan_, true);
  HostPool* pool = residency_.host_pool();
  planner::Problem problem{step.recording.graph, profile(step), limits_};
  problem.limits.host_bytes = pool == nullptr ? 0 : pool->budget_bytes();
  try {
    planner::validate(problem.graph);
    step.plan = planner::adopt(*saved_, problem);
  } catch (const std::invalid_argument& reason) {
    if (is_first_try) {
      warn_(std::string("the saved plan does not match this step, so a new one is made: ") +
            reason.what());
    }
    return false;
  }
  step.is_ample = false;
  if (pool != nullptr) pool->reserve(step.plan->host_peak_bytes);
  return true;
}

void PlanSource::tune(KnownStep& step) {
  if (step.steps_before_timing != 0 || !step.plan) return;
  TransferBackend* transfer = residency_.transfer();
  if (!step.warm_times.poll(transfer == nullptr ? 0 : transfer->settled_stall_seconds())) return;
  step.warm_times.apply_to(step.recording.graph);
  planner::Plan old_plan = *step.plan;
  if (old_plan.host_peak_bytes > 0) {
    step.link_slowdown *= explain_stalls({step.recording.graph, profile(step), limits_}, old_plan,
                                         step.warm_times.stall_seconds());
  }
  step.steps_before_timing.reset();
  step.warm_times = {};

  search(step, planner::Effort::kFull);
  const planner::Timing old =
      planner::simulate({step.recording.graph, profile(step), limits_}, old_plan);
  if (step.plan && step.plan->step_seconds < old.step_seconds) return;
  old_plan.step_seconds = old.step_seconds;
  old_plan.extra_seconds = old.extra_seconds;
  old_plan.least_extra_seconds = step.plan ? step.plan->least_extra_seconds : 0;
  step.plan = std::move(old_plan);
}

void PlanSource::search(KnownStep& step, planner::Effort effort) {
  planner::Problem problem{std::move(step.recording.graph), profile(step), limits_};
  const Stopwatch planning;
  const ScopeExit give_back([&] {
    step.recording.graph = std::move(problem.graph);
    planning_seconds_ += planning.seconds();
  });
  step.plan.reset();
  HostPool* pool = residency_.host_pool();
  problem.limits.host_bytes = pool == nullptr ? 0 : pool->budget_bytes();
  try {
    planner::validate(problem.graph);
    take_warm_times(problem.graph);
    step.is_ample = planner::plain_peak_bytes(problem) <= aim_bytes();
    if (!step.is_ample) {
      problem.limits.device_bytes =
          aim_bytes() - (1 + step.failures) * planner::margin_bytes(limits_.device_bytes);
      step.plan = planner::make_plan(problem, effort);
      problem.limits.device_bytes = limits_.device_bytes;
    }
    if (!step.plan) step.plan = planner::make_plan(problem, effort);
  } catch (const std::logic_error& error) {
    // The online policy has carried this step before, so training goes on.
    warn_(std::string("this step runs without a plan, because of a fault in Ebbtide: ") +
          error.what());
  }
  if (step.plan && pool != nullptr) pool->reserve(step.plan->host_peak_bytes);
}

}  // namespace ebbtide::runtime

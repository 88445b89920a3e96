#include "runtime/plans/warm_times.h"

#include <array>
#include <utility>

namespace ebbtide::runtime {
namespace {

std::vector<double> op_seconds_of(const planner::Graph& graph) {
  std::vector<double> seconds(graph.ops.size());
  std::ranges::transform(graph.ops, seconds.begin(), &planner::Op::seconds);
  return seconds;
}

}  // namespace

void WarmTimes::add_step(const planner::Graph& graph, ReadTimes read) {
  steps_.push_back({op_seconds_of(graph), std::move(read)});
}

bool WarmTimes::poll(double stall_seconds) {
  for (Step& step : steps_) {
    if (!step.read) continue;
    if (!step.read(step.op_seconds, false)) return false;
    step.read = nullptr;
    stall_seconds_ = std::min(stall_seconds_, stall_seconds);
  }
  return !wants_step();
}

void WarmTimes::apply_to(planner::Graph& graph) const {
  for (std::size_t op = 0; op < graph.ops.size(); ++op) {
    std::array<double, kSteps> seconds{};
    std::ranges::transform(steps_, seconds.begin(),
                           [&](const Step& step) { return step.op_seconds.at(op); });
    std::ranges::sort(seconds);
    graph.ops[op].seconds = seconds[kSteps / 2];
  }
}

void complete_times(planner::Graph& graph, const ReadTimes& read) {
  std::vector<double> seconds = op_seconds_of(graph);
  read(seconds, true);
  for (std::size_t op = 0; op < graph.ops.size(); ++op) graph.ops[op].seconds = seconds[op];
}

}  // namespace ebbtide::runtime

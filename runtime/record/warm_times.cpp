#include "runtime/record/warm_times.h"

#include <array>
#include <utility>

namespace ebbtide::runtime {

void WarmTimes::add_step(std::vector<double> op_seconds, ReadTimes read) {
  steps_.push_back({std::move(op_seconds), std::move(read)});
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

std::vector<double> WarmTimes::median_op_seconds() const {
  std::vector<double> medians(steps_.front().op_seconds.size());
  for (std::size_t op = 0; op < medians.size(); ++op) {
    std::array<double, kSteps> seconds{};
    std::ranges::transform(steps_, seconds.begin(),
                           [&](const Step& step) { return step.op_seconds.at(op); });
    std::ranges::sort(seconds);
    medians[op] = seconds[kSteps / 2];
  }
  return medians;
}

void complete_times(planner::Graph& graph, const ReadTimes& read) {
  std::vector<double> seconds(graph.ops.size());
  std::ranges::transform(graph.ops, seconds.begin(), &planner::Op::seconds);
  read(seconds, true);
  for (std::size_t op = 0; op < graph.ops.size(); ++op) graph.ops[op].seconds = seconds[op];
}

}  // namespace ebbtide::runtime

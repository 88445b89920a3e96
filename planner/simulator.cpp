#include "planner/simulator.h"

#include <algorithm>
#include <vector>

#include "planner/stop.h"

namespace ebbtide::planner {

Timing simulate(const Problem& problem, const Plan& plan, std::vector<Event>* events,
                const std::stop_token& stop) {
  const Graph& graph = problem.graph;
  std::vector<ValueIds> asked_for(graph.ops.size());
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    throw_if_stopped(stop);
    for (const Span& span : graph.values[id].spans) asked_for[span.first].push_back(id);
  }

  Timing timing;
  double& clock = timing.step_seconds;
  double out_lane_free_at = 0;
  double in_lane_free_at = 0;
  std::vector<double> copy_done_at(graph.values.size(), 0);
  const auto occupy = [&](double& lane, Event::Kind kind, std::int32_t target, double seconds) {
    throw_if_stopped(stop);
    if (events != nullptr) events->push_back({kind, target, lane, seconds});
    lane += seconds;
  };
  const auto await = [&](ValueId id) {
    if (copy_done_at[id] <= clock) return;
    timing.stall_seconds += copy_done_at[id] - clock;
    occupy(clock, Event::Kind::kStall, id, copy_done_at[id] - clock);
  };
  const auto start_copy = [&](Event::Kind kind, ValueId id, double& lane_free_at) {
    clock += problem.device.action_seconds;
    lane_free_at = std::max(lane_free_at, clock);
    occupy(lane_free_at, kind, id, problem.device.copy_seconds(graph.values[id].bytes));
    copy_done_at[id] = lane_free_at;
  };

  auto action = plan.actions.begin();
  for (OpId now = 0; now < graph.op_count(); ++now) {
    for (; action != plan.actions.end() && action->before_op == now; ++action) {
      switch (action->kind) {
        case ActionKind::kReplay:
        case ActionKind::kReplayInPlace: {
          const Op& op = graph.ops[action->target];
          std::ranges::for_each(op.inputs, await);
          timing.replay_seconds += op.seconds + problem.device.action_seconds;
          occupy(clock, Event::Kind::kReplay, action->target,
                 op.seconds + problem.device.action_seconds);
          break;
        }
        case ActionKind::kCopyOut:
          start_copy(Event::Kind::kCopyOut, action->target, out_lane_free_at);
          break;
        case ActionKind::kFetch:
          start_copy(Event::Kind::kFetch, action->target,
                     problem.device.is_link_duplex ? in_lane_free_at : out_lane_free_at);
          break;
        case ActionKind::kFree:
          await(action->target);
          break;
      }
    }
    std::ranges::for_each(asked_for[now], await);
    occupy(clock, Event::Kind::kOp, now, graph.ops[now].seconds);
  }
  timing.extra_seconds = clock - graph.seconds();
  return timing;
}

}  // namespace ebbtide::planner

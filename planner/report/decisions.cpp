#include "planner/report/decisions.h"

#include <algorithm>
#include <array>

namespace ebbtide::planner {

std::vector<Decision> decisions_of(const Graph& graph, const Plan& plan) {
  std::vector<std::int32_t> replays(graph.ops.size());
  std::vector<bool> is_offloaded(graph.values.size());
  // Before which op the runtime first stops holding each value.
  std::vector<OpId> freed_at(graph.values.size(), kNone);
  for (const ValueId id : plan.held) freed_at[id] = graph.op_count();
  for (const Action& action : plan.actions) {
    if (action.kind == ActionKind::kReplay || action.kind == ActionKind::kReplayInPlace) {
      ++replays[action.target];
    } else if (action.kind == ActionKind::kCopyOut) {
      is_offloaded[action.target] = true;
    } else if (action.kind == ActionKind::kFree) {
      freed_at[action.target] = std::min(freed_at[action.target], action.before_op);
    }
  }

  std::vector<Decision> decisions;
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    const Value& value = graph.values[id];
    const bool is_asked_for = value.spans.size() > 1;
    const bool is_saved = is_asked_for || value.saved_until != kNone;
    if (!is_saved && freed_at[id] == kNone) continue;
    const OpId needed_at = is_asked_for ? value.spans.back().first : value.saved_until;
    Decision decision{id, is_saved ? Decision::Kind::kKeep : Decision::Kind::kCheckpoint,
                      value.recomputable ? replays[value.producer] : 0};
    if (is_offloaded[id]) {
      decision.kind = Decision::Kind::kOffload;
    } else if (is_saved && decision.replays > 0 && freed_at[id] <= needed_at) {
      decision.kind = Decision::Kind::kRecompute;
    }
    decisions.push_back(decision);
  }
  return decisions;
}

const char* name_of(Decision::Kind kind) {
  constexpr std::array kNames{"keep", "recompute", "offload", "checkpoint"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace ebbtide::planner

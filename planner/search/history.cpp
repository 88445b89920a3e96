#include "planner/search/history.h"

#include <algorithm>
#include <numeric>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

Moment span_end(const Value& value, const Span& span) {
  return span.last == value.overwritten_by ? op_start(span.last, span.last)
                                           : op_end(span.last, span.last);
}

Moment span_begin(const Value& value, const Span& span) {
  if (&span != value.spans.data()) return op_start(span.first, span.first);
  return value.producer == kNone ? stage_start(span.first) : op_end(span.first, span.first);
}

/// For each value, the last op at which it could be rebuilt from what exists anyway.
std::vector<OpId> free_to_rebuild_until(const Problem& problem, const std::stop_token& stop) {
  const Graph& graph = problem.graph;
  std::vector<OpId> until(graph.values.size(), kNone);
  if (!problem.limits.recompute) return until;
  for (const Op& op : graph.ops) {
    throw_if_stopped(stop);
    OpId inputs_until = graph.op_count();
    for (const ValueId id : op.inputs) {
      const Value& input = graph.values[id];
      const OpId last = input.spans.front().last;
      const OpId kept_until = input.recomputable ? until[id] : input.saved_until;
      inputs_until = std::min(inputs_until,
                              std::max(kept_until, last == input.overwritten_by ? last - 1 : last));
    }
    for (const ValueId id : op.outputs) {
      if (graph.values[id].recomputable) until[id] = inputs_until;
    }
  }
  return until;
}

/// The memory in use during each op, if the values that `leaves` picks are there only in their
/// spans.
template <typename Leaves>
std::vector<std::int64_t> levels(const Graph& graph, const std::vector<History>& plain,
                                 const std::stop_token& stop, const Leaves& leaves) {
  std::vector<std::int64_t> level_bytes(graph.ops.size() + 1);
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    throw_if_stopped(stop);
    const Value& value = graph.values[id];
    const auto add = [&](const Span& span) {
      level_bytes[span.first] += value.bytes;
      level_bytes[span.last == value.overwritten_by ? span.last : span.last + 1] -= value.bytes;
    };
    if (leaves(value)) {
      std::ranges::for_each(value.spans, add);
    } else {
      add({value.spans.front().first, stage_of(plain[id].back().moment)});
    }
  }
  level_bytes.pop_back();
  std::partial_sum(level_bytes.begin(), level_bytes.end(), level_bytes.begin());
  for (OpId op = 0; op < graph.op_count(); ++op) {
    level_bytes[op] += graph.ops[op].background_bytes + graph.ops[op].workspace_bytes;
  }
  return level_bytes;
}

}  // namespace

std::vector<History> plain_histories(const Problem& problem, const std::stop_token& stop) {
  const std::vector<OpId> rebuildable_until = free_to_rebuild_until(problem, stop);
  std::vector<History> histories(problem.graph.values.size());
  for (ValueId id = 0; id < problem.graph.value_count(); ++id) {
    throw_if_stopped(stop);
    const Value& value = problem.graph.values[id];
    History& history = histories[id];
    for (const Span& span : value.spans) {
      history.push_back({.moment = span_begin(value, span),
                         .kind = history.empty() ? Touch::Kind::kBirth : Touch::Kind::kUse});
      history.push_back({.moment = span_end(value, span)});
    }
    if (value.saved_until > std::max(value.spans.back().last, rebuildable_until[id])) {
      history.push_back(
          {.moment = op_end(value.saved_until, value.saved_until), .kind = Touch::Kind::kRetain});
    }
  }
  return histories;
}

std::vector<std::int64_t> plain_levels(const Graph& graph, const std::vector<History>& plain,
                                       const std::stop_token& stop) {
  return levels(graph, plain, stop, [](const Value&) { return false; });
}

std::vector<std::int64_t> least_levels(const Problem& problem, const std::vector<History>& plain,
                                       const std::stop_token& stop) {
  return levels(problem.graph, plain, stop, [&](const Value& value) {
    return (value.recomputable && problem.limits.recompute) ||
           (value.placement != Placement::kDevice && value.bytes <= problem.limits.host_bytes);
  });
}

bool program_holds(const Value& value, Moment moment) {
  const auto span = std::ranges::lower_bound(value.spans, stage_of(moment), {}, &Span::last);
  return span != value.spans.end() && span_begin(value, *span) <= moment &&
         moment < span_end(value, *span);
}

std::size_t index_after(const History& history, Moment moment) {
  return std::ranges::upper_bound(history, moment, {}, &Touch::moment) - history.begin();
}

bool is_replayed_at(const History& history, Moment moment) {
  const auto touch = std::ranges::lower_bound(history, moment, {}, &Touch::moment);
  return touch != history.end() && touch->moment == moment && touch->kind == Touch::Kind::kReplay;
}

std::int64_t running_bytes(const Graph& graph, OpId op) {
  std::int64_t bytes = graph.ops[op].workspace_bytes;
  for (const ValueId id : graph.ops[op].outputs) bytes += graph.values[id].bytes;
  return bytes;
}

}  // namespace ebbtide::planner

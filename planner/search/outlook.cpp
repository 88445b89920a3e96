#include "planner/search/outlook.h"

#include <algorithm>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {

Outlook::Outlook(const Problem& problem, std::stop_token stop_token)
    : problem(problem),
      stop(std::move(stop_token)),
      plain(plain_histories(problem, stop)),
      plain_level_bytes(plain_levels(problem.graph, plain, stop)),
      readers(plain.size()),
      needed_until(plain.size(), kNone) {
  const Graph& graph = problem.graph;
  agendas.reserve(graph.ops.size());
  for (OpId op = 0; op < graph.op_count(); ++op) {
    throw_if_stopped(stop);
    agendas.emplace_back();
  }
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    throw_if_stopped(stop);
    const Value& value = graph.values[id];
    if (value.producer == kNone) agendas[value.spans.front().first].met.push_back(id);
    for (const Span& span : value.spans) {
      agendas[span.last].released.push_back(id);
      if (&span == value.spans.data()) continue;
      agendas[span.first].asked.push_back(id);
      needed_until[id] = span.first;
    }
    if (plain[id].back().kind == Touch::Kind::kRetain) {
      agendas[value.saved_until].retained.push_back(id);
      needed_until[id] = value.saved_until;
    }
  }
  useful_until = needed_until;
  for (OpId op = graph.op_count() - 1; op >= 0 && problem.limits.recompute; --op) {
    throw_if_stopped(stop);
    OpId until = kNone;
    for (const ValueId id : graph.ops[op].outputs) {
      if (graph.values[id].recomputable) until = std::max(until, useful_until[id]);
    }
    if (until == kNone) continue;
    for (const ValueId id : graph.ops[op].inputs) {
      useful_until[id] = std::max(useful_until[id], until);
      readers[id].push_back(op);
    }
  }
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    throw_if_stopped(stop);
    std::ranges::reverse(readers[id]);
    if (useful_until[id] != kNone) agendas[useful_until[id]].expiring.push_back(id);
  }
}

OpId Outlook::due_at(ValueId id, OpId now) const {
  if (needed_until[id] < now) return useful_until[id];
  const auto& spans = problem.graph.values[id].spans;
  const auto next = std::ranges::lower_bound(spans.begin() + 1, spans.end(), now, {}, &Span::first);
  return next == spans.end() ? needed_until[id] : next->first;
}

}  // namespace ebbtide::planner

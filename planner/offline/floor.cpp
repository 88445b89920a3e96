#include "planner/offline/floor.h"

#include <numeric>

namespace ebbtide::planner {

std::vector<std::int64_t> floor_levels(const Graph& graph) {
  std::vector<std::int64_t> level_bytes(graph.ops.size() + 1);
  for (const Value& value : graph.values) {
    for (const Span& span : value.spans) {
      level_bytes[span.first] += value.bytes;
      level_bytes[span.last == value.overwritten_by ? span.last : span.last + 1] -= value.bytes;
    }
  }
  level_bytes.pop_back();
  std::partial_sum(level_bytes.begin(), level_bytes.end(), level_bytes.begin());
  for (OpId id = 0; id < graph.op_count(); ++id) {
    level_bytes[id] += graph.ops[id].background_bytes + graph.ops[id].workspace_bytes;
  }
  return level_bytes;
}

}  // namespace ebbtide::planner

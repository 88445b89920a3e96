#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

namespace ebbtide::planner {

struct Arc {
  std::int32_t from = 0;
  std::int32_t to = 0;
  std::int64_t capacity = 0;
};

/// A minimum cut. For each node, whether it is on the sink's side, which is as small as can be.
std::vector<bool> sink_side(const std::vector<Arc>& arcs, std::int32_t node_count,
                            std::int32_t source, std::int32_t sink, const std::stop_token& stop);

}  // namespace ebbtide::planner

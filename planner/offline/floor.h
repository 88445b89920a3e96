#pragma once

#include <cstdint>
#include <vector>

#include "planner/graph.h"

namespace ebbtide::planner {

/// The memory in use during each op with every saved value away. No plan is below it anywhere.
std::vector<std::int64_t> floor_levels(const Graph& graph);

}  // namespace ebbtide::planner

#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

#include "planner/graph.h"

namespace ebbtide::planner {

/// The memory in use during each op with every saved value away. No plan is below it anywhere.
std::vector<std::int64_t> floor_levels(const Graph& graph, const std::stop_token& stop = {});

}  // namespace ebbtide::planner

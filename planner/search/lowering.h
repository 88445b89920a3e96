#pragma once

#include <vector>

#include "planner/plan.h"
#include "planner/search/history.h"

namespace ebbtide::planner {

/// Turns histories that fit into actions, and fixes when each copy starts and each source is
/// freed: as much overlap with compute as the memory left over allows. Leaves step_seconds unset.
Plan lower(const Problem& problem, const std::vector<History>& histories,
           const std::stop_token& stop);

}  // namespace ebbtide::planner

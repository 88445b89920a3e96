#pragma once

#include <optional>
#include <vector>

#include "planner/search/outlook.h"

namespace ebbtide::planner {

/// Lowers histories that fit, and assesses the plan. Throws std::logic_error if it has a fault.
Plan checked_plan(const Outlook& outlook, const std::vector<History>& histories);

/// The clocks of walks and searches are rough about copies, so simulated times choose between
/// plans.
void keep_faster(std::optional<Plan>& best, std::optional<Plan> other);

}  // namespace ebbtide::planner

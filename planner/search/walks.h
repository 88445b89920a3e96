#pragma once

#include <optional>
#include <vector>

#include "planner/planner.h"
#include "planner/search/outlook.h"

namespace ebbtide::planner {

struct Walks {
  std::optional<Plan> best;
  /// The best histories that a search can start from. Empty if there are none.
  std::vector<History> start;
};

/// Walks under as many policies as the effort allows. A walk that finds no room for a replay is
/// tried again, keeping what would have made that replay needless.
Walks walk_with_each_policy(const Outlook& outlook, Effort effort);

}  // namespace ebbtide::planner

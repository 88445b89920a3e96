#pragma once

#include <optional>
#include <vector>

#include "planner/planner.h"
#include "planner/search/outlook.h"

namespace ebbtide::planner {

struct Walks {
  std::optional<Plan> best;
  /// The best histories that a search can start from. Empty if none were found or wanted.
  std::vector<History> start;
};

/// Walks under as many policies as the effort allows. A walk that finds no room for a replay is
/// tried again, keeping what would have made that replay needless.
Walks walk_with_each_policy(const Outlook& outlook, Effort effort, bool wants_start);

}  // namespace ebbtide::planner

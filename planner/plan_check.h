// Judges a plan by walking through it. Shares no code with the search.
#pragma once

#include <cstdint>
#include <stop_token>
#include <string>
#include <vector>

#include "planner/plan.h"

namespace ebbtide::planner {

struct Verdict {
  /// Empty for a plan that can be carried out inside the limits.
  std::string fault;
  std::int64_t peak_bytes = 0;
  std::int64_t host_peak_bytes = 0;
  /// The most memory in use during each op and the actions before it.
  std::vector<std::int64_t> level_bytes;
};

/// The graph must be valid; the plan may be anything.
Verdict check_plan(const Problem& problem, const Plan& plan, const std::stop_token& stop = {});

}  // namespace ebbtide::planner

#pragma once

#include <string>

#include "planner/plan.h"

namespace ebbtide::planner {

/// A plan in one line, for a log. The plan must pass check_plan.
std::string plan_line(const Problem& problem, const Plan& plan);

}  // namespace ebbtide::planner

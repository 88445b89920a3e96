// The sentences that the terminal, the JSON and the page share.
#pragma once

#include <string>
#include <vector>

#include "planner/report/report.h"

namespace ebbtide::planner {

std::string verdict_of(const Report& report);
/// What the graph and its times rest on.
std::string basis_of(const Report& report);
/// What sets the floor, and what would lower it or make the step fit.
std::string floor_cause_of(const Report& report);
std::vector<std::string> advice_for(const Report& report);

/// "12.3 ms", "1.20 s".
std::string format_seconds(double seconds);

}  // namespace ebbtide::planner

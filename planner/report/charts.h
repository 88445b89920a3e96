// The page's charts as data. Each is thinned to about a screen's width, whatever the step's length.
#pragma once

#include "planner/files/document.h"
#include "planner/report/report.h"

namespace ebbtide::planner {

/// Memory by kind, at the fullest op of each stretch of the step.
Json memory_chart(const Report& report, bool is_planned);
Json measured_memory_chart(const Measurements& measured);
/// Bars for the compute stream and the two copy lanes.
Json lanes_chart(const Report& report, const Plan& plan);
/// Step time at budgets from the floor to the plain peak. This plans each of them.
Json budget_chart(const Report& report);

}  // namespace ebbtide::planner

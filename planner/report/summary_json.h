#pragma once

#include "planner/files/document.h"
#include "planner/report/report.h"

namespace ebbtide::planner {

/// The verdict, the figures and each tensor's decision.
Json summary_json(const Report& report);

}  // namespace ebbtide::planner

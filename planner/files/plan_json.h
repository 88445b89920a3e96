// A plan's own keys, as they stand in a plan file and in the graph file of a real step.
#pragma once

#include "planner/files/document.h"

namespace ebbtide::planner {

Json plan_json(const Plan& plan);
/// Every id is in range. Whether the plan can be carried out is for check_plan to say.
Plan read_plan(const Node& node, OpId op_count, ValueId value_count);

}  // namespace ebbtide::planner

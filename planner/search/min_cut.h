#pragma once

#include <vector>

#include "planner/search/schedule.h"

namespace ebbtide::planner {

/// A first guess at which ops to replay: the cheapest set for the memory that it saves at the
/// plain step's fullest stage, saving as much as it can without saving more than is needed.
/// It is blind to the memory that the replays themselves take. `plain` has no edits.
std::vector<bool> cheapest_ops_to_replay(const Schedule& plain);

/// No plan adds less time than this. It looks only at the plain step's fullest stage, is blind to
/// the memory that replays take, and takes copies for free while the link has time.
double least_extra_seconds(const Schedule& plain);

}  // namespace ebbtide::planner

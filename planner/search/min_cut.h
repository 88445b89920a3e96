#pragma once

#include <vector>

#include "planner/search/outlook.h"

namespace ebbtide::planner {

/// A first guess at which ops to replay. It is the cheapest set for the memory that it saves at the
/// plain step's fullest stage, and saves as much as it can without saving more than is needed. It
/// ignores the memory that the replays themselves take.
std::vector<bool> cheapest_ops_to_replay(const Outlook& outlook);

/// No plan adds less time than this. It looks only at the plain step's fullest stage, is blind to
/// the memory that replays take, and takes copies for free while the link has time.
double least_extra_seconds(const Outlook& outlook);

}  // namespace ebbtide::planner

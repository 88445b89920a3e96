#pragma once

#include <span>

#include "planner/graph.h"

namespace ebbtide::planner {

/// `ops`, in their original order, are the rest of a chain of replays that is to make `wanted`.
/// Returns the values with the fewest bytes that, had they been kept, would make the first of
/// these ops needless. They are all that passes some point of the chain.
ValueIds narrowest_cut(const Graph& graph, std::span<const OpId> ops, const ValueIds& wanted);

}  // namespace ebbtide::planner

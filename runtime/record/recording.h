#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "planner/graph.h"
#include "runtime/record/signature.h"
#include "runtime/values/details.h"

namespace ebbtide::runtime {

/// The pseudo-op at which backward asks for a saved value.
inline constexpr std::string_view kUnpackName = "unpack";

/// A step that has run, as the planner and reports need it.
struct Recording {
  planner::Graph graph;
  /// The graph may have one more op than this, at its end.
  Signature signature;
  /// One for each op of the graph, and one for each value.
  std::vector<OpDetail> op_details;
  std::vector<ValueDetail> value_details;
  /// The memory in use when the step opened.
  std::int64_t opening_bytes = 0;
};

}  // namespace ebbtide::runtime

#pragma once

#include <ebbtide/mark.h>

#include <string>

#include "planner/graph.h"

namespace ebbtide::torch_ext {

/// The mark of the innermost MarkScope on this thread.
Mark current_mark();
bool is_any_op_marked();
Mark mark_of_op(const std::string& op_name);

inline planner::Placement placement_of(Mark mark) {
  if (mark == Mark::kKeep) return planner::Placement::kDevice;
  return mark == Mark::kOffload ? planner::Placement::kHost : planner::Placement::kAny;
}

}  // namespace ebbtide::torch_ext

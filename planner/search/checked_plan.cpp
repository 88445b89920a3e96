#include "planner/search/checked_plan.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "planner/planner.h"
#include "planner/search/lowering.h"

namespace ebbtide::planner {

Plan checked_plan(const Outlook& outlook, const std::vector<History>& histories) {
  Plan plan = lower(outlook.problem, histories, outlook.stop);
  const std::string fault = assess(outlook.problem, plan, outlook.stop);
  if (!fault.empty()) throw std::logic_error("make_plan: invalid plan, " + fault);
  return plan;
}

void keep_faster(std::optional<Plan>& best, std::optional<Plan> other) {
  if (other && (!best || other->step_seconds < best->step_seconds)) best = std::move(other);
}

}  // namespace ebbtide::planner

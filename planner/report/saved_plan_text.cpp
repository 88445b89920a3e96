#include <stdexcept>

#include "planner/files/plan_file.h"
#include "planner/report/outputs.h"

namespace ebbtide::planner {

std::string saved_plan_text(const Report& report) {
  if (!report.plan) throw std::invalid_argument("there is no plan to save: the step does not fit");
  return plan_text(to_saved_plan(report.problem.graph, *report.plan));
}

}  // namespace ebbtide::planner

// Prints small random problems, each with the planner's answer, as lines of JSON for optimum.py.
#include <iostream>
#include <string>

#include "bench/graphs.h"
#include "planner/planner.h"

namespace ebbtide::planner {
namespace {

constexpr int kProblems = 120;

template <typename Items, typename Print>
void print_list(const Items& items, const Print& print) {
  std::cout << '[';
  for (const auto& item : items) {
    if (&item != items.data()) std::cout << ',';
    print(item);
  }
  std::cout << ']';
}

void print_graph(const Graph& graph) {
  const auto print_id = [](ValueId id) { std::cout << id; };
  std::cout << R"("ops":)";
  print_list(graph.ops, [&](const Op& op) {
    std::cout << R"({"seconds":)" << op.seconds << R"(,"workspace_bytes":)" << op.workspace_bytes
              << R"(,"background_bytes":)" << op.background_bytes << R"(,"inputs":)";
    print_list(op.inputs, print_id);
    std::cout << R"(,"outputs":)";
    print_list(op.outputs, print_id);
    std::cout << '}';
  });
  std::cout << R"(,"values":)";
  print_list(graph.values, [](const Value& value) {
    std::cout << R"({"bytes":)" << value.bytes << R"(,"producer":)" << value.producer
              << R"(,"overwritten_by":)" << value.overwritten_by << R"(,"recomputable":)"
              << value.recomputable << R"(,"spans":)";
    print_list(value.spans,
               [](Span span) { std::cout << '[' << span.first << ',' << span.last << ']'; });
    std::cout << '}';
  });
}

void print_problem(int seed) {
  const Problem problem = small_problem(seed);
  const std::optional<Plan> plan = make_plan(problem);
  std::cout << R"({"budget_bytes":)" << problem.limits.device_bytes << R"(,"action_seconds":)"
            << problem.device.action_seconds << ',';
  if (plan) {
    std::cout << R"("extra_seconds":)" << plan->extra_seconds << R"(,"least_extra_seconds":)"
              << plan->least_extra_seconds << ',';
  }
  print_graph(problem.graph);
  std::cout << "}\n";
}

}  // namespace
}  // namespace ebbtide::planner

int main() {  // NOLINT(bugprone-exception-escape)
  std::cout.precision(12);
  for (int seed = 0; seed < ebbtide::planner::kProblems; ++seed) {
    ebbtide::planner::print_problem(seed);
  }
}

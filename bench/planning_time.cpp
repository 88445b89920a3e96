// Times the planner on random graphs, on one thread and on all.
#include <oneapi/tbb/task_arena.h>

#include <cstdio>

#include "bench/graphs.h"
#include "planner/planner.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::planner {
namespace {

void time_planning(int forward_ops, bool offloads) {
  std::mt19937 random(1);
  Problem problem{random_graph(random, forward_ops)};
  const std::int64_t peak_bytes = plain_peak_bytes(problem);
  const double plain_seconds = problem.graph.seconds();
  problem.limits = {peak_bytes * 2 / 5, offloads ? peak_bytes : 0};
  problem.device.link_bytes_per_second = static_cast<double>(peak_bytes) / plain_seconds;

  const runtime::Stopwatch alone;
  tbb::task_arena(1).execute([&] { make_plan(problem); });
  const double alone_seconds = alone.seconds();
  const runtime::Stopwatch together;
  const Plan plan = make_plan(problem).value_or(Plan());
  const double seconds = together.seconds();
  std::printf("| %d | %s | %.2f s | %.2f | %.1f%% | %.1f%% |%s\n", problem.graph.op_count(),
              offloads ? "yes" : "no", seconds, alone_seconds / seconds,
              100 * plan.extra_seconds / plain_seconds,
              100 * plan.least_extra_seconds / plain_seconds,
              plan.actions.empty() ? " no plan was found" : "");
}

}  // namespace
}  // namespace ebbtide::planner

int main() {  // NOLINT(bugprone-exception-escape)
  std::puts("| ops | offload | planning | gain from oneTBB | extra time | lower bound |");
  std::puts("| --- | --- | --- | --- | --- | --- |");
  for (const int forward_ops : {630, 6300}) {
    for (const bool offloads : {false, true})
      ebbtide::planner::time_planning(forward_ops, offloads);
  }
}

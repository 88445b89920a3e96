// Times the planner on random graphs and on long chains, in seconds of CPU over all threads.
#include <cstdio>
#include <ctime>
#include <string>
#include <utility>

#include "bench/graphs.h"
#include "planner/planner.h"

namespace ebbtide::planner {
namespace {

void time_planning(const std::string& name, Graph graph, double share_of_peak) {
  Problem problem{std::move(graph)};
  const std::int64_t peak_bytes = plain_peak_bytes(problem);
  const double plain_seconds = problem.graph.seconds();
  problem.device.link_bytes_per_second = static_cast<double>(peak_bytes) / plain_seconds;
  for (const bool offloads : {false, true}) {
    problem.limits = {static_cast<std::int64_t>(share_of_peak * static_cast<double>(peak_bytes)),
                      offloads ? peak_bytes : 0};
    std::printf("| %s | %d | %g | %s |", name.c_str(), problem.graph.op_count(), share_of_peak,
                offloads ? "yes" : "no");
    double least_seconds = 0;
    for (const Effort effort : {Effort::kQuick, Effort::kFull}) {
      const std::clock_t start = std::clock();
      const std::optional<Plan> plan = make_plan(problem, effort);
      std::printf(" %.2f s, ", static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
      if (plan) {
        std::printf("%.1f%% |", 100 * plan->extra_seconds / plain_seconds);
        least_seconds = plan->least_extra_seconds;
      } else {
        std::printf("no plan |");
      }
    }
    std::printf(" %.1f%% |\n", 100 * least_seconds / plain_seconds);
    std::fflush(stdout);
  }
}

void time_all() {
  std::puts("| graph | ops | budget / plain peak | offload | quick | full | lower bound |");
  std::puts("| --- | --- | --- | --- | --- | --- | --- |");
  for (const int forward_ops : {630, 6300}) {
    std::mt19937 random(1);
    time_planning("random", random_graph(random, forward_ops), 0.4);
  }
  for (const int cells : {1000, 10'000}) {
    for (const double share_of_peak : {0.3, 0.05}) {
      time_planning("GRU, " + std::to_string(cells) + " cells", unrolled_gru(cells), share_of_peak);
    }
  }
}

}  // namespace
}  // namespace ebbtide::planner

int main() {  // NOLINT(bugprone-exception-escape)
  ebbtide::planner::time_all();
}

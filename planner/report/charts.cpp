#include "planner/report/charts.h"

#include <algorithm>
#include <array>
#include <map>

#include "planner/planner.h"
#include "planner/side_by_side.h"
#include "planner/simulator.h"

namespace ebbtide::planner {
namespace {

constexpr std::int64_t kMostPoints = 800;

std::vector<OpId> fullest_ops(const std::vector<std::int64_t>& level_bytes) {
  const std::int64_t count = std::ssize(level_bytes);
  const std::int64_t stride = (count + kMostPoints - 1) / kMostPoints;
  std::vector<OpId> ops;
  for (std::int64_t first = 0; first < count; first += stride) {
    const auto begin = level_bytes.begin();
    const auto fullest = std::max_element(begin + first, begin + std::min(first + stride, count));
    ops.push_back(static_cast<OpId>(fullest - begin));
  }
  return ops;
}

}  // namespace

Json memory_chart(const Report& report, bool is_planned) {
  const std::vector<std::int64_t> level_bytes = report.levels(is_planned);
  Json points = Json::array();
  for (const OpId op : fullest_ops(level_bytes)) {
    const Parts parts = report.parts_at(op, level_bytes[op], is_planned);
    points.push_back({{"at", op},
                      {"op", report.problem.graph.ops[op].name},
                      {"module", report.step->op_notes[op].module},
                      {"bytes",
                       {parts.weight_bytes, parts.optimizer_bytes, parts.gradient_bytes,
                        parts.activation_bytes, parts.workspace_bytes}}});
  }
  return points;
}

Json measured_memory_chart(const Measurements& measured) {
  Json points = Json::array();
  for (const OpId op : fullest_ops(measured.level_bytes)) {
    points.push_back({{"x", op}, {"y", measured.level_bytes[op]}});
  }
  return points;
}

Json lanes_chart(const Report& report, const Plan& plan) {
  std::vector<Event> events;
  simulate(report.problem, plan, &events);
  // In the order of Event::Kind.
  constexpr std::array kNames{"forward", "recompute", "wait", "offload", "fetch"};
  // Within a slice of time, the events of one kind become one bar of their total length.
  const double slice_seconds = plan.step_seconds / kMostPoints;
  std::map<std::string, std::vector<std::array<double, 2>>> bars;
  for (const Event& event : events) {
    if (event.seconds == 0) continue;
    const bool is_backward =
        event.kind == Event::Kind::kOp && report.step->op_notes[event.target].is_backward;
    auto& list = bars[is_backward ? "backward" : kNames.at(static_cast<std::size_t>(event.kind))];
    if (!list.empty() && (event.start_seconds - list.back()[1] < 1e-3 * slice_seconds ||
                          event.start_seconds - list.back()[0] < slice_seconds)) {
      list.back()[1] += event.seconds;
    } else {
      list.push_back({event.start_seconds, event.start_seconds + event.seconds});
    }
  }
  return bars.empty() ? Json::object() : Json(bars);
}

Json budget_chart(const Report& report) {
  // Of the way from the floor to the plain peak; the curve bends near the floor.
  constexpr std::array kShares{0.03, 0.08, 0.15, 0.25, 0.4, 0.6, 0.8};
  const std::int64_t range_bytes = report.plain.peak_bytes - report.floor_bytes;
  std::vector<std::optional<Plan>> plans(range_bytes > 0 ? kShares.size() : 0);
  side_by_side(plans.size(), [&](std::size_t index) {
    Problem problem = report.problem;
    problem.limits.device_bytes =
        report.floor_bytes +
        static_cast<std::int64_t>(kShares.at(index) * static_cast<double>(range_bytes));
    plans[index] = make_plan(problem, Effort::kQuick);
  });
  plans.push_back(report.plan);
  plans.emplace_back(report.plain);
  std::map<std::int64_t, double> seconds_by_peak;
  for (const std::optional<Plan>& plan : plans) {
    if (plan) seconds_by_peak[plan->peak_bytes] = plan->step_seconds;
  }
  Json points = Json::array();
  double best_seconds = kMostSeconds * kMostSeconds;
  for (const auto& [peak_bytes, seconds] : seconds_by_peak) {
    // A plan for one budget serves all larger ones.
    best_seconds = std::min(best_seconds, seconds);
    points.push_back({{"x", peak_bytes}, {"y", best_seconds}});
  }
  return points;
}

}  // namespace ebbtide::planner

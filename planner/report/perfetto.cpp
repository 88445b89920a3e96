#include <array>

#include "planner/files/document.h"
#include "planner/report/outputs.h"
#include "planner/simulator.h"

namespace ebbtide::planner {
namespace {

constexpr std::array kThreadNames{"compute", "copies to the host", "copies to the device"};

Json slice_json(const Report& report, const Event& event) {
  const Graph& graph = report.problem.graph;
  const bool is_of_op = event.kind == Event::Kind::kOp || event.kind == Event::Kind::kReplay;
  const OpId op = is_of_op ? event.target : graph.values[event.target].producer;
  // In the order of Event::Kind.
  constexpr std::array kVerbs{"", "recompute ", "wait for ", "offload ", "fetch "};
  constexpr std::array kThreads{0, 0, 0, 1, 2};
  const auto kind = static_cast<std::size_t>(event.kind);
  Json details{{"module", op == kNone ? "" : report.step->op_notes[op].module}};
  if (!is_of_op) details["bytes"] = graph.values[event.target].bytes;
  return {{"name", kVerbs.at(kind) + (op == kNone ? "input" : graph.ops[op].name)},
          {"ph", "X"},
          {"pid", 1},
          {"tid", 1 + kThreads.at(kind)},
          {"ts", 1e6 * event.start_seconds},
          {"dur", 1e6 * event.seconds},
          {"args", std::move(details)}};
}

}  // namespace

std::string perfetto_text(const Report& report) {
  const Plan& plan = report.plan ? *report.plan : report.plain;
  std::vector<Event> events;
  simulate(report.problem, plan, &events);
  const std::vector<std::int64_t> level_bytes = report.levels(report.fits());

  Json list = Json::array();
  const auto add_name = [&](const char* what, std::size_t thread, const char* name) {
    list.push_back(
        {{"name", what}, {"ph", "M"}, {"pid", 1}, {"tid", thread}, {"args", {{"name", name}}}});
  };
  add_name("process_name", 0, report.plan ? "planned step, predicted" : "plain step, predicted");
  for (std::size_t at = 0; at < kThreadNames.size(); ++at) {
    add_name("thread_name", 1 + at, kThreadNames.at(at));
  }
  for (const Event& event : events) {
    if (event.seconds == 0) continue;
    list.push_back(slice_json(report, event));
    if (event.kind != Event::Kind::kOp) continue;
    list.push_back({{"name", "device memory"},
                    {"ph", "C"},
                    {"pid", 1},
                    {"ts", 1e6 * event.start_seconds},
                    {"args", {{"bytes", level_bytes[event.target]}}}});
  }
  return to_text({{"displayTimeUnit", "ms"}, {"traceEvents", std::move(list)}});
}

}  // namespace ebbtide::planner

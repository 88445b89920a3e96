#include "planner/files/plan_file.h"

#include <algorithm>

#include "planner/files/plan_json.h"

namespace ebbtide::planner {
namespace {

constexpr int kPlanVersion = 1;
constexpr std::int32_t kMostActions = 16'000'000;
// In the order of ActionKind.
const Node::Words kActionNames{"replay", "replay_in_place", "copy_out", "fetch", "free"};

}  // namespace

Json plan_json(const Plan& plan) {
  Json actions = Json::array();
  for (const Action& action : plan.actions) {
    actions.push_back(
        {action.before_op, kActionNames.begin()[static_cast<int>(action.kind)], action.target});
  }
  return {{"peak_bytes", plan.peak_bytes},
          {"host_peak_bytes", plan.host_peak_bytes},
          {"step_seconds", plan.step_seconds},
          {"extra_seconds", std::max(plan.extra_seconds, 0.0)},
          {"least_extra_seconds", plan.least_extra_seconds},
          {"held", plan.held},
          {"actions", std::move(actions)}};
}

Plan read_plan(const Node& node, OpId op_count, ValueId value_count) {
  node.allow_only({"peak_bytes", "host_peak_bytes", "step_seconds", "extra_seconds",
                   "least_extra_seconds", "held", "actions"});
  Plan plan{.peak_bytes = node.bytes("peak_bytes"),
            .host_peak_bytes = node.bytes("host_peak_bytes"),
            .step_seconds = node.seconds("step_seconds"),
            .extra_seconds = node.seconds("extra_seconds"),
            .least_extra_seconds = node.seconds("least_extra_seconds")};
  const Node held = node.at("held");
  for (std::int32_t at = 0, count = held.length(0, value_count); at < count; ++at) {
    plan.held.push_back(held[at].index(value_count, "values"));
  }
  const Node actions = node.at("actions");
  for (std::int32_t at = 0, count = actions.length(0, kMostActions); at < count; ++at) {
    const Node action = actions[at];
    static_cast<void>(action.length(3, 3));
    const auto kind = static_cast<ActionKind>(action[1].choice(kActionNames));
    const bool is_replay = kind == ActionKind::kReplay || kind == ActionKind::kReplayInPlace;
    plan.actions.push_back(
        {static_cast<OpId>(
             action[0].integer(at == 0 ? 0 : plan.actions.back().before_op, op_count)),
         kind,
         is_replay ? action[2].index(op_count, "ops") : action[2].index(value_count, "values")});
  }
  return plan;
}

SavedPlan parse_plan(std::string_view text) {
  const Json document = parse_document(text, "plan", kPlanVersion);
  const Node root(document, "");
  root.allow_only({"format", "version", "op_names", "value_bytes", "plan"});
  SavedPlan saved;
  const Node names = root.at("op_names");
  const OpId op_count = names.length(0, kMostOps);
  for (OpId id = 0; id < op_count; ++id) saved.op_names.push_back(names[id].text());
  const Node sizes = root.at("value_bytes");
  const ValueId value_count = sizes.length(0, kMostValues);
  for (ValueId id = 0; id < value_count; ++id) saved.value_bytes.push_back(sizes[id].bytes());
  saved.plan = read_plan(root.at("plan"), op_count, value_count);
  return saved;
}

SavedPlan load_plan(const std::filesystem::path& path) {
  return parse_file(path, parse_plan);
}

std::string plan_text(const SavedPlan& saved) {
  Json document = new_document("plan", kPlanVersion);
  document["op_names"] = saved.op_names;
  document["value_bytes"] = saved.value_bytes;
  document["plan"] = plan_json(saved.plan);
  return to_text(document);
}

}  // namespace ebbtide::planner

#include "runtime/execute/follower.h"

#include <limits>
#include <utility>

namespace ebbtide::runtime {

using planner::ActionKind;

bool Follower::can_start(const planner::Plan& plan, planner::OpId before_op) {
  for (const planner::Action& action : plan.actions) {
    if (action.before_op >= before_op) break;
    if (action.kind != ActionKind::kFree && action.kind != ActionKind::kCopyOut) return false;
  }
  return true;
}

void Follower::start(const planner::Plan& plan, planner::ValueId value_count) {
  plan_ = &plan;
  next_action_ = 0;
  is_held_.assign(value_count, false);
  for (const planner::ValueId id : plan.held) is_held_[id] = true;
  for (planner::ValueId id = 0; Value* value = recorder_.value(id); ++id) welcome(*value);
}

void Follower::stop() {
  if (std::exchange(plan_, nullptr) == nullptr) return;
  next_action_ = 0;
  for (planner::ValueId id = 0; Value* value = recorder_.value(id); ++id) {
    if (std::exchange(value->is_held_by_plan, false)) residency_.update_hold(*value);
  }
}

void Follower::welcome(Value& value) {
  if (plan_ == nullptr || value.id >= std::ssize(is_held_)) return;
  const bool is_held = is_held_[value.id];
  if (std::exchange(value.is_held_by_plan, is_held) != is_held) residency_.update_hold(value);
}

void Follower::advance(planner::OpId before_op) {
  while (plan_ != nullptr && next_action_ < plan_->actions.size() &&
         plan_->actions[next_action_].before_op <= before_op) {
    const planner::Action action = plan_->actions[next_action_++];
    if (action.kind == ActionKind::kReplay || action.kind == ActionKind::kReplayInPlace) {
      replay(action.target, action.kind == ActionKind::kReplayInPlace);
      continue;
    }
    Value* value = recorder_.value(action.target);
    if (value == nullptr) continue;
    if (action.kind == ActionKind::kFree) {
      free(*value);
    } else if (action.kind == ActionKind::kCopyOut) {
      if (value->is_held && !value->is_with_program) residency_.copy_out(*value);
    } else {
      value->is_held_by_plan = true;
      if (value->is_on_host() && !value->is_on_device()) policy_.fetch(*value);
    }
  }
}

void Follower::replay(planner::OpId op, bool in_place) {
  Recipe* recipe = recorder_.recipe(op);
  if (recipe == nullptr) return;
  bool is_anything_missing = false;
  for (Value* output : recipe->outputs) {
    if (output == nullptr || output->is_on_device()) continue;
    output->is_held_by_plan = true;
    is_anything_missing = true;
  }
  Value* consumed = in_place ? recipe->overwritten : nullptr;
  if (is_anything_missing) policy_.replay(*recipe, in_place);
  if (consumed != nullptr) free(*consumed);
}

void Follower::free(Value& value) {
  // What is on the host stays the plan's until it has been fetched and freed again.
  if (value.is_on_host() && !value.is_with_program && value.is_on_device() &&
      residency_.drop(value)) {
    return;
  }
  value.is_held_by_plan = false;
  residency_.update_hold(value);
  if (!value.is_held || value.is_with_program || value.buffer->is_shared()) return;
  if (!residency_.drop(value) && !value.is_needed()) {
    residency_.abandon(value, std::numeric_limits<std::int64_t>::max());
  }
}

}  // namespace ebbtide::runtime

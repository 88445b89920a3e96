#include "planner/search/moves.h"

#include <algorithm>

namespace ebbtide::planner {
namespace {

// Bounds the recursion; further back than this an input is kept.
constexpr int kLongestChain = 1000;
// A stage this close to the limit has no room for another value of any size that matters.
constexpr double kCrowdedShare = 0.97;

}  // namespace

Moves::Moves(Schedule& schedule)
    : schedule_(schedule),
      graph_(schedule.problem().graph),
      crowded_before_stage_(graph_.ops.size() + 1),
      estimates_(graph_.values.size()) {
  survey();
}

void Moves::survey() {
  const double crowded_bytes =
      kCrowdedShare * static_cast<double>(schedule_.problem().limits.device_bytes);
  for (OpId stage = 0; stage < graph_.op_count(); ++stage) {
    const bool crowded = static_cast<double>(schedule_.device().level_bytes(stage)) > crowded_bytes;
    crowded_before_stage_[stage + 1] = crowded_before_stage_[stage] + (crowded ? 1 : 0);
  }
}

std::int32_t Moves::crowded_stages(Moment from, Moment until) const {
  return crowded_before_stage_[stage_of(until) + 1] - crowded_before_stage_[stage_of(from) + 1];
}

bool Moves::is_evictable(Gap gap) const {
  const History& history = schedule_.history(gap.value);
  const Moment from = history[gap.index - 1].moment;
  return !history[gap.index].makes() &&
         round_to_end(from) < round_to_start(history[gap.index].moment) &&
         !program_holds(graph_.values[gap.value], from);
}

bool Moves::can_recompute(ValueId id) const {
  return schedule_.problem().limits.recompute && graph_.values[id].recomputable;
}

bool Moves::can_offload(ValueId id) const {
  const Value& value = graph_.values[id];
  return value.placement != Placement::kDevice && value.bytes > 0 &&
         value.bytes <= schedule_.problem().limits.host_bytes;
}

bool Moves::recompute(Gap gap, const Sourcing& sourcing) {
  sourcing_ = sourcing;
  ++move_;
  const OpId op = graph_.values[gap.value].producer;
  const History& history = schedule_.history(gap.value);
  const Moment from = history[gap.index - 1].moment;
  OpId stage = stage_of(history[gap.index].moment);
  if (sourcing.is_early) {
    do {
      --stage;
    } while (stage > stage_of(from) && graph_.ops[stage].outputs.empty());
    if (stage <= stage_of(from)) return false;
  }
  Moment end = op_end(stage, op);
  if (end <= from) return false;
  if (const auto shared = next_replay(op, from); sourcing.merge && shared && *shared < end) {
    end = *shared;
  }
  add_replay(gap.value, stage_of(end), 0);
  remove_unused_replays();
  return true;
}

void Moves::offload(Gap gap, Span away) {
  Touch& use = schedule_.edit(gap.value)[gap.index];
  use.fetched = true;
  use.away = away;
}

void Moves::keep(Gap gap) {
  Touch& touch = schedule_.edit(gap.value)[gap.index];
  touch.fetched = false;
  if (touch.kind != Touch::Kind::kReplay) return;
  remove_making(gap.value, touch.moment);
  remove_unused_replays();
}

bool Moves::is_replayed(OpId op, Moment end) const {
  return std::ranges::any_of(graph_.ops[op].outputs, [&](ValueId id) {
    return is_replayed_at(schedule_.history(id), end);
  });
}

std::optional<Moment> Moves::next_replay(OpId op, Moment after) const {
  std::optional<Moment> next;
  for (const ValueId id : graph_.ops[op].outputs) {
    for (const Touch& touch : schedule_.history(id)) {
      if (touch.kind == Touch::Kind::kReplay && touch.moment > after) {
        next = std::min(next.value_or(touch.moment), touch.moment);
      }
    }
  }
  return next;
}

bool Moves::is_on_device(ValueId id, Moment moment) const {
  const History& history = schedule_.history(id);
  const std::size_t next = index_after(history, moment);
  return stage_of(history[next - 1].moment) == stage_of(moment) ||
         (next < history.size() && history[next].continues());
}

Moment Moves::use_moment(ValueId input, OpId stage, OpId op) const {
  return graph_.values[input].overwritten_by == op ? op_start(stage, op) : op_end(stage, op);
}

/// The cheaper way to have a value for the replays of a stage: keep it, or replay it there too.
const Moves::Estimate& Moves::estimate(ValueId id, OpId stage, int depth) {
  Estimate& result = estimates_[id];
  if (result.move == move_) return result;
  result = {move_, 0, false};
  schedule_.add_work(1);
  const Value& value = graph_.values[id];
  const Moment now = op_start(stage, stage) - 1;
  if (value.spans.front().first >= stage || is_on_device(id, now)) return result;

  const bool replayable = can_recompute(id) && depth < kLongestChain;
  if (sourcing_.replayed_ops != nullptr) {
    result.replay = replayable && (*sourcing_.replayed_ops)[value.producer];
    return result;
  }
  const History& history = schedule_.history(id);
  const double seconds_per_stage =
      sourcing_.seconds_per_byte_stage * static_cast<double>(value.bytes);
  result.seconds =
      seconds_per_stage * crowded_stages(history[index_after(history, now) - 1].moment, now);
  if (!replayable) return result;

  const Op& producer = graph_.ops[value.producer];
  double seconds = producer.seconds + schedule_.problem().device.action_seconds;
  if (const auto later = next_replay(value.producer, now); sourcing_.merge && later) {
    seconds = seconds_per_stage * crowded_stages(now, *later);
  }
  for (const ValueId input : producer.inputs) {
    if (seconds >= result.seconds) break;
    seconds += estimate(input, stage, depth + 1).seconds;
  }
  if (seconds < result.seconds) result = {move_, seconds, true};
  return result;
}

void Moves::add_replay(ValueId id, OpId stage, int depth) {
  const OpId op = graph_.values[id].producer;
  const Moment end = op_end(stage, op);
  const bool is_new = !is_replayed(op, end);
  insert_making(id, end);
  if (!is_new) return;
  for (const ValueId input : graph_.ops[op].inputs) {
    add_use(input, use_moment(input, stage, op), depth + 1);
  }
  if (const auto later = next_replay(op, end); sourcing_.merge && later) {
    pull_forward(op, *later, end);
  }
}

void Moves::add_use(ValueId id, Moment moment, int depth) {
  // A weight would otherwise collect a use for every replay in the step.
  if (program_holds(graph_.values[id], moment)) return;
  Touch use{.moment = moment};
  if (!is_on_device(id, moment)) {
    const History& history = schedule_.history(id);
    const std::size_t next = index_after(history, moment);
    const bool is_on_host = next < history.size() && history[next].fetched;
    // A later use in this same stage means that it is being kept or fetched for the stage anyway.
    const bool is_wanted_here =
        next < history.size() && stage_of(history[next].moment) == stage_of(moment);
    if (!is_wanted_here && estimate(id, stage_of(moment), depth).replay) {
      add_replay(id, stage_of(moment), depth);
    } else if (is_on_host) {
      Touch& later = schedule_.edit(id)[next];
      use.fetched = true;
      use.away = later.away;
      later.fetched = !sourcing_.merge && !is_wanted_here;
    } else if (sourcing_.offload && can_offload(id)) {
      const OpId fullest =
          schedule_.device().highest_stage(stage_of(history[next - 1].moment), stage_of(moment));
      use.fetched = true;
      use.away = {fullest, fullest};
    }
  }
  History& history = schedule_.edit(id);
  history.insert(history.begin() + static_cast<std::ptrdiff_t>(index_after(history, moment)), use);
}

void Moves::insert_making(ValueId id, Moment end) {
  // Siblings share the replay's cost, so theirs may change too.
  for (const ValueId sibling : graph_.ops[op_of(end)].outputs) schedule_.edit(sibling);
  History& history = schedule_.edit(id);
  const auto next = history.begin() + static_cast<std::ptrdiff_t>(index_after(history, end));
  if (next != history.end()) next->fetched = false;
  history.insert(next, {.moment = end, .kind = Touch::Kind::kReplay});
  maybe_unused_.push_back(id);
}

void Moves::pull_forward(OpId op, Moment from, Moment to) {
  for (const ValueId id : graph_.ops[op].outputs) {
    const History& history = schedule_.history(id);
    if (!is_replayed_at(history, from)) continue;
    const std::size_t next = index_after(history, to);
    if (history[next].moment == from && history[next - 1].moment != to) insert_making(id, to);
    remove_making(id, from);
  }
}

void Moves::remove_making(ValueId id, Moment end) {
  const OpId op = op_of(end);
  for (const ValueId sibling : graph_.ops[op].outputs) schedule_.edit(sibling);
  std::erase_if(schedule_.edit(id), [&](const Touch& touch) { return touch.moment == end; });
  if (is_replayed(op, end)) return;
  for (const ValueId input : graph_.ops[op].inputs) {
    const Moment moment = use_moment(input, stage_of(end), op);
    if (program_holds(graph_.values[input], moment)) continue;
    History& history = schedule_.edit(input);
    const auto use = std::ranges::lower_bound(history, moment, {}, &Touch::moment);
    if (const auto next = use + 1; use->fetched && next != history.end() && next->continues()) {
      next->fetched = true;
      next->away = use->away;
    }
    history.erase(use);
    maybe_unused_.push_back(input);
  }
}

void Moves::remove_unused_replays() {
  while (!maybe_unused_.empty()) {
    const ValueId id = maybe_unused_.back();
    maybe_unused_.pop_back();
    const History& history = schedule_.history(id);
    for (std::size_t index = history.size() - 1; index > 0; --index) {
      if (history[index].makes() && (index + 1 == history.size() || history[index + 1].makes())) {
        remove_making(id, history[index].moment);
      }
    }
  }
}

}  // namespace ebbtide::planner

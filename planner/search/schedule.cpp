#include "planner/search/schedule.h"

#include <algorithm>
#include <span>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

// Even a hidden copy takes memory bandwidth from compute, and may be late.
constexpr double kCostPerHiddenCopySecond = 0.02;

std::vector<std::int64_t> background_of(const Graph& graph) {
  std::vector<std::int64_t> bytes;
  bytes.reserve(graph.ops.size());
  for (const Op& op : graph.ops) bytes.push_back(op.background_bytes);
  return bytes;
}

void replace(Timeline& timeline, const std::vector<Interval>& before,
             const std::vector<Interval>& after) {
  auto [old_interval, new_interval] = std::ranges::mismatch(before, after);
  for (; old_interval != before.end() && new_interval != after.end();
       ++old_interval, ++new_interval) {
    timeline.replace(*old_interval, *new_interval);
  }
  for (; old_interval != before.end(); ++old_interval) timeline.remove(*old_interval);
  for (; new_interval != after.end(); ++new_interval) timeline.add(*new_interval);
}

}  // namespace

Schedule::Schedule(const Problem& problem, std::stop_token stop)
    : problem_(&problem),
      stop_(std::move(stop)),
      histories_(plain_histories(problem, stop_)),
      footprints_(histories_.size()),
      device_(background_of(problem.graph), problem.limits.device_bytes),
      host_(std::vector<std::int64_t>(problem.graph.ops.size(), 0), problem.limits.host_bytes),
      link_(problem.graph, std::vector<double>(problem.graph.ops.size())),
      is_edited_(histories_.size()),
      bookmarked_(histories_.size()),
      is_changed_since_bookmark_(histories_.size()) {
  std::int64_t all_bytes = 0;
  for (const Value& value : problem.graph.values) all_bytes += value.bytes;
  can_fill_host_ = problem.limits.host_bytes > 0 && all_bytes > problem.limits.host_bytes;
  for (OpId op = 0; op < problem.graph.op_count(); ++op) {
    throw_if_stopped(stop_);
    device_.add({op_start(op, op), op_end(op, op), running_bytes(problem.graph, op)});
  }
  for (ValueId id = 0; id < problem.graph.value_count(); ++id) {
    bookmarked_[id] = histories_[id];
    lay_out(id, footprints_[id]);
    exchange({}, footprints_[id]);
  }
  device_.settle();
}

History& Schedule::edit(ValueId id) {
  throw_if_stopped(stop_);
  if (!is_edited_[id]) {
    is_edited_[id] = true;
    if (edited_count_ == originals_.size()) originals_.emplace_back();
    Original& original = originals_[edited_count_++];
    original.id = id;
    original.history = histories_[id];
    work_ += std::ssize(original.history);
  }
  return histories_[id];
}

Schedule::Score Schedule::score() {
  if (!std::exchange(is_scored_, edited_count_ > 0)) {
    for (Original& original : std::span(originals_).first(edited_count_)) {
      Footprint& footprint = footprints_[original.id];
      std::swap(original.footprint, footprint);
      link_.cancel(original.footprint.bookings);
      lay_out(original.id, footprint);
      exchange(original.footprint, footprint);
    }
  }
  return {seconds_, device_.overflow(), !can_fill_host_ || host_.overflow() == 0};
}

void Schedule::accept() {
  if (!is_scored_) score();
  for (const Original& original : std::span(originals_).first(edited_count_)) {
    if (!is_changed_since_bookmark_[original.id]) changed_since_bookmark_.push_back(original.id);
    is_changed_since_bookmark_[original.id] = true;
  }
  end_trial();
}

void Schedule::reject() {
  for (Original& original : std::span(originals_).first(edited_count_)) {
    std::swap(histories_[original.id], original.history);
    if (!is_scored_) continue;
    Footprint& footprint = footprints_[original.id];
    link_.cancel(footprint.bookings);
    link_.reinstate(original.footprint.bookings);
    exchange(footprint, original.footprint);
    std::swap(footprint, original.footprint);
  }
  end_trial();
}

void Schedule::retime_copies() {
  const Graph& graph = problem_->graph;
  std::vector<double> replay_seconds(graph.ops.size());
  std::vector<std::pair<Moment, ValueId>> offloaded;
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    throw_if_stopped(stop_);
    for (const Touch& touch : histories_[id]) {
      if (touch.kind == Touch::Kind::kReplay && pays_for_replay(id, touch.moment)) {
        replay_seconds[stage_of(touch.moment)] += graph.ops[op_of(touch.moment)].seconds;
      }
    }
    const auto fetch = std::ranges::find_if(histories_[id], &Touch::fetched);
    if (fetch != histories_[id].end()) offloaded.emplace_back((fetch - 1)->moment, id);
  }
  link_ = LinkCalendar(graph, replay_seconds);
  // The lanes are first in, first out.
  std::ranges::sort(offloaded, stoppable_less(stop_));
  for (const auto& [left_at, id] : offloaded) {
    const Footprint before = footprints_[id];
    lay_out(id, footprints_[id]);
    exchange(before, footprints_[id]);
  }
  device_.settle();
}

void Schedule::end_trial() {
  device_.settle();
  for (const Original& original : std::span(originals_).first(edited_count_)) {
    is_edited_[original.id] = false;
  }
  edited_count_ = 0;
  is_scored_ = false;
}

void Schedule::bookmark() {
  for (const ValueId id : changed_since_bookmark_) {
    throw_if_stopped(stop_);
    bookmarked_[id] = histories_[id];
    is_changed_since_bookmark_[id] = false;
  }
  changed_since_bookmark_.clear();
}

void Schedule::exchange(const Footprint& before, const Footprint& after) {
  throw_if_stopped(stop_);
  replace(device_, before.device, after.device);
  if (can_fill_host_) replace(host_, before.host, after.host);
  seconds_ += after.seconds - before.seconds;
}

void Schedule::lay_out(ValueId id, Footprint& footprint) {
  footprint.device.clear();
  footprint.host.clear();
  footprint.bookings.clear();
  footprint.seconds = 0;
  const History& history = histories_[id];
  Interval stay{history.front().moment, history.front().moment, problem_->graph.values[id].bytes};
  for (const Touch& touch : std::span(history).subspan(1)) {
    if (touch.fetched) {
      const Interval away = lay_out_offload(id, stay.end, touch, footprint);
      stay.end = away.begin;
      footprint.device.push_back(stay);
      stay.begin = away.end;
    } else if (touch.makes()) {
      footprint.device.push_back(stay);
      lay_out_replay(id, touch.moment, footprint);
      stay.begin = touch.moment;
    }
    stay.end = touch.moment;
  }
  footprint.device.push_back(stay);
  if (problem_->graph.values[id].placement == Placement::kHost && footprint.host.empty()) {
    // The penalty for not obeying the placement is more than an offload can ever cost.
    footprint.seconds +=
        3 * (problem_->device.copy_seconds(stay.bytes) + problem_->device.action_seconds);
  }
}

/// A replay that serves several outputs is charged to the first of them.
bool Schedule::pays_for_replay(ValueId id, Moment end) const {
  for (const ValueId sibling : problem_->graph.ops[op_of(end)].outputs) {
    if (sibling == id) break;
    if (is_replayed_at(histories_[sibling], end)) return false;
  }
  return true;
}

void Schedule::lay_out_replay(ValueId id, Moment end, Footprint& footprint) const {
  if (!pays_for_replay(id, end)) return;
  const Graph& graph = problem_->graph;
  const OpId op = op_of(end);
  footprint.device.push_back({round_to_start(end), end, running_bytes(graph, op)});
  footprint.seconds += graph.ops[op].seconds + problem_->device.action_seconds;
}

/// Books both copies and returns the time for which the value is off the device.
Interval Schedule::lay_out_offload(ValueId id, Moment left_at, const Touch& use,
                                   Footprint& footprint) {
  const std::int64_t bytes = problem_->graph.values[id].bytes;
  const double copy_seconds = problem_->device.copy_seconds(bytes);
  const bool returns = needs_device(histories_[id], use);
  const OpId need = stage_of(use.moment);
  const OpId released = std::min(stage_of(left_at) + 1, need);
  const OpId away_first = std::clamp(use.away.first, released, need);
  const OpId back_from = std::clamp(use.away.last + 1, away_first, need);
  Interval away{round_to_end(left_at), use.moment, bytes};

  const auto out = link_.book_copy_out(released, away_first, copy_seconds, footprint.bookings);
  if (out.stage > released) away.begin = op_end(out.stage - 1, out.stage - 1);
  double stall_seconds = out.stall_seconds;
  if (returns) {
    const auto in = link_.book_fetch(back_from, use.moment, copy_seconds, footprint.bookings);
    away.end = in.stage < need ? op_start(in.stage, in.stage) : round_to_start(use.moment);
    stall_seconds += in.stall_seconds;
  }
  const OpId last_op = problem_->graph.op_count() - 1;
  footprint.host.push_back({round_to_end(left_at),
                            returns ? round_to_end(use.moment) : op_end(last_op, last_op), bytes});
  footprint.seconds += stall_seconds + 2 * (problem_->device.action_seconds +
                                            kCostPerHiddenCopySecond * copy_seconds);
  return away;
}

}  // namespace ebbtide::planner

#include "planner/search/walk_log.h"

#include <algorithm>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

bool ends_on_host(const History& history) {
  return history.back().fetched && history.back().kind == Touch::Kind::kRetain;
}

}  // namespace

WalkLog::WalkLog(const Outlook& outlook)
    : outlook_(outlook),
      histories_(outlook.plain.size()),
      program_touches_(outlook.plain.size()),
      offloaded_at_(outlook.plain.size(), kNone),
      last_pass_of_stage_(outlook.agendas.size()) {}

bool WalkLog::was_touched_by_program(ValueId id, OpId stage) const {
  return histories_[id].back().moment >= op_start(stage, stage);
}

void WalkLog::begin_run(OpId stage, OpId op) {
  if (stage_of(run_) != stage) {
    pass_ = 0;
  } else if (op <= op_of(run_)) {
    last_pass_of_stage_[stage] = ++pass_;
  }
  run_ = op_start(stage, op, op == stage ? kLastPass : pass_);
}

void WalkLog::append(ValueId id, Touch touch) {
  History& history = histories_[id];
  if (offloaded_at_[id] != kNone) {
    // Only a history's last touch can be served by the host, and the gap covers an earlier one.
    if (ends_on_host(history)) history.pop_back();
    touch.fetched = true;
    touch.away = {offloaded_at_[id], stage_of(touch.moment)};
    if (touch.kind != Touch::Kind::kRetain) {
      offloaded_at_[id] = kNone;
      host_bytes_ -= outlook_.problem.graph.values[id].bytes;
      host_released_at_ = round_to_end(run_);
    }
  }
  history.push_back(touch);
}

void WalkLog::note_read(ValueId id) {
  const bool overwrites = outlook_.problem.graph.values[id].overwritten_by == op_of(run_);
  append(id, {.moment = overwrites ? run_ : round_to_end(run_)});
}

void WalkLog::note_remade(ValueId id) {
  append(id, {.moment = round_to_end(run_), .kind = Touch::Kind::kReplay});
}

void WalkLog::note_program_touch(ValueId id) {
  const History& plain = outlook_.plain[id];
  histories_[id].reserve(plain.size());
  append(id, plain[program_touches_[id]++]);
}

void WalkLog::note_offload(ValueId id, OpId stage) {
  const std::int64_t bytes = outlook_.problem.graph.values[id].bytes;
  History& history = histories_[id];
  // The copy starts after the last use. If the host may have been full since, the value waits.
  if (round_to_end(history.back().moment) < host_released_at_) {
    if (host_peak_bytes_ + bytes > outlook_.problem.limits.host_bytes) {
      history.push_back({.moment = host_released_at_});
      has_waited_for_host_ = true;
    } else {
      host_peak_bytes_ += bytes;
    }
  }
  offloaded_at_[id] = stage;
  host_bytes_ += bytes;
  host_peak_bytes_ = std::max(host_peak_bytes_, host_bytes_);
}

void WalkLog::note_expiry_on_host(ValueId id) {
  // A plan has no action that frees a host copy. One that nothing touches is never made at all.
  if (ends_on_host(histories_[id])) return;
  offloaded_at_[id] = kNone;
  host_bytes_ -= outlook_.problem.graph.values[id].bytes;
}

std::vector<History> WalkLog::finish() && {
  for (History& history : histories_) {
    throw_if_stopped(outlook_.stop);
    for (Touch& touch : history) {
      if (op_of(touch.moment) != kNone &&
          pass_of(touch.moment) == last_pass_of_stage_[stage_of(touch.moment)]) {
        touch.moment = in_last_pass(touch.moment);
      }
    }
  }
  return std::move(histories_);
}

}  // namespace ebbtide::planner

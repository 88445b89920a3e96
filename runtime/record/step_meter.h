#pragma once

#include <ebbtide/stats.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "planner/step.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {

/// Measures steps op by op, for reports.
class StepMeter {
 public:
  /// `planning_seconds` is a running total.
  void begin_step(double planning_seconds) {
    open_.level_bytes.clear();
    planning_seconds_ = planning_seconds;
    running_ = {};
  }

  void end_op(planner::OpId op, std::int64_t level_bytes, double planning_seconds) {
    open_.level_bytes.resize(op + 1, std::max<std::int64_t>(level_bytes, 0));
    open_.step_seconds = running_.seconds() - (planning_seconds - planning_seconds_);
  }

  /// For a step that is complete, and was recorded.
  void end_step(const Stats& stats) {
    open_.peak_bytes = stats.peak_bytes;
    open_.recomputed_ops = stats.recomputed_ops;
    open_.offloaded_bytes = stats.offloaded_bytes;
    for (std::int64_t& bytes : open_.level_bytes) bytes = std::min(bytes, stats.peak_bytes);
    std::swap(open_, last_);
  }

  /// Leaves stall_seconds to the caller.
  [[nodiscard]] const planner::Measurements& last() const { return last_; }

 private:
  planner::Measurements open_;
  planner::Measurements last_;
  Stopwatch running_;
  double planning_seconds_ = 0;
};

}  // namespace ebbtide::runtime

#pragma once

#include <ebbtide/stats.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "planner/step.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {

/// Measures the memory of each op and the time of each step, for reports.
class StepMeter {
 public:
  void begin_step() {
    open_.level_bytes.clear();
    open_.step_seconds = 0;
    running_ = {};
  }

  void note_level(planner::OpId op, std::int64_t bytes) {
    while (std::ssize(open_.level_bytes) <= op) open_.level_bytes.push_back(bytes);
  }
  /// Call it after each op that may be the last: a step's end is noticed only some time later.
  /// `waited_seconds` is how long the step has waited for plans, which is left out.
  void note_time(double waited_seconds) {
    open_.step_seconds = running_.seconds() - waited_seconds;
  }
  [[nodiscard]] double open_seconds() const { return open_.step_seconds; }

  /// Makes the open step the last one. It must be complete, and all its ops must have been noted.
  void end_step(const Stats& stats) {
    open_.peak_bytes = stats.peak_bytes;
    open_.recomputed_ops = stats.recomputed_ops;
    open_.offloaded_bytes = stats.offloaded_bytes;
    std::swap(open_, last_);
  }

  /// Leaves stall_seconds to the caller.
  [[nodiscard]] planner::Measurements last() const {
    planner::Measurements measured = last_;
    for (std::int64_t& bytes : measured.level_bytes) {
      bytes = std::max<std::int64_t>(std::min(bytes, measured.peak_bytes), 0);
    }
    return measured;
  }

 private:
  planner::Measurements open_;
  planner::Measurements last_;
  Stopwatch running_;
};

}  // namespace ebbtide::runtime

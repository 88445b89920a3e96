#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "planner/graph.h"

namespace ebbtide::runtime {

/// Writes the times of a finished step's ops, where they were not known as the ops were recorded.
/// Returns false, having done nothing, if that means waiting for the device and `may_wait` is
/// false.
using ReadTimes = std::function<bool(std::span<double> op_seconds, bool may_wait)>;

/// What a few steps that followed one plan took. The recording itself is of a cold step.
class WarmTimes {
 public:
  [[nodiscard]] bool wants_step() const { return std::ssize(steps_) < kSteps; }
  /// `read` completes the times later, once the device has them.
  void add_step(std::vector<double> op_seconds, ReadTimes read);
  /// Collects what the device has finished, with `stall_seconds` of a recent step. Never waits.
  /// Returns whether all steps are in.
  bool poll(double stall_seconds);

  // These two need all steps to be in.

  [[nodiscard]] std::vector<double> median_op_seconds() const;
  /// The lowest seen, since noise only adds to it.
  [[nodiscard]] double stall_seconds() const { return stall_seconds_; }

 private:
  static constexpr int kSteps = 3;

  struct Step {
    std::vector<double> op_seconds;
    /// Empty once it has been called with success.
    ReadTimes read;
  };

  std::vector<Step> steps_;
  double stall_seconds_ = std::numeric_limits<double>::infinity();
};

/// Gives the graph its own step's times, waiting for them if need be.
void complete_times(planner::Graph& graph, const ReadTimes& read);

}  // namespace ebbtide::runtime

#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/execute/program.h"
#include "runtime/record/recording.h"
#include "runtime/record/warm_times.h"

namespace ebbtide::runtime {

/// The plan of a known step for one amount of memory in use at its opening.
struct StepPlan {
  std::int64_t opening_bytes = 0;
  /// The level that it was made to stay below.
  std::int64_t aim_bytes = 0;
  /// Null while the search runs, and if it found none.
  std::shared_ptr<const Program> program;
  bool is_searched = false;
  /// How many steps of just this size are still to follow it before it is tuned to their times.
  /// Empty if it has been tuned, or is not worth it.
  std::optional<std::int32_t> steps_before_timing;
  WarmTimes warm_times;
  /// How much slower than its rate the link has proved, with compute running beside it.
  double link_slowdown = 1;

  [[nodiscard]] bool wants_times() const {
    return steps_before_timing == 0 && warm_times.wants_step();
  }
};

/// A step that has been seen, with its plans.
struct KnownStep {
  /// No other known step has had it.
  std::uint64_t id = 0;
  /// Of the step that came after it last time; 0 if none has.
  std::uint64_t next_id = 0;
  std::shared_ptr<const Recording> recording;
  /// The most recently used comes first.
  std::vector<std::shared_ptr<StepPlan>> plans;
  /// The sizes of the gradients that were present when it opened, the last few times. Autograd
  /// adds to a gradient that is present and takes over one that is not, so this tells the first
  /// micro-batch from the others long before their ops differ.
  std::vector<std::int64_t> opening_gradient_bytes;
  /// How often its plan has proved wrong, so that it was recorded anew.
  std::int32_t failures = 0;
  bool was_recorded_without_evicting = false;
  bool has_recurred = false;
  /// It seems to hold less than its recording says. Its next step measures and polls every op.
  bool wants_measuring = false;

  /// Null if none has been made.
  [[nodiscard]] const Program* newest_program() const {
    const auto found =
        std::ranges::find_if(plans, [](const auto& plan) { return plan->is_searched; });
    return found == plans.end() ? nullptr : (*found)->program.get();
  }

  /// Whether it fits with nothing evicted, as far as is known. Then so does any smaller step like
  /// it.
  [[nodiscard]] bool is_ample() const {
    const Program* program = newest_program();
    return program == nullptr ? was_recorded_without_evicting : program->is_ample;
  }

  /// Its graph for that opening, with the best times that are known.
  [[nodiscard]] planner::Graph graph_opening_with(std::int64_t bytes) const {
    planner::Graph graph = recording->graph;
    for (planner::Op& op : graph.ops) op.background_bytes += bytes - recording->opening_bytes;
    if (const Program* program = newest_program()) {
      for (planner::OpId op = 0; op < program->expected.op_count(); ++op) {
        graph.ops[op].seconds = program->instructions[op].seconds;
      }
    }
    return graph;
  }
};

}  // namespace ebbtide::runtime

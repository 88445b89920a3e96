#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "planner/plan.h"
#include "runtime/plans/warm_times.h"
#include "runtime/record/recorder.h"

namespace ebbtide::runtime {

/// A step that has been seen, and the plan for it once one was wanted.
struct KnownStep {
  Recording recording;
  std::optional<planner::Plan> plan;
  /// Set once planning was tried: the memory in use at the opening of the step it was tried for.
  std::optional<std::int64_t> planned_opening_bytes;
  /// And the level that it aimed for.
  std::int64_t planned_aim_bytes = 0;
  /// As far as is known, it fits with nothing evicted; then so does any smaller step like it.
  bool is_ample = false;
  /// How often its plan has proved wrong, so that it was recorded anew.
  std::int32_t failures = 0;
  /// Steps of just this size that are still to follow the plan before it is tuned to their times.
  /// Empty if it has been tuned, or is not worth it.
  std::optional<std::int32_t> steps_before_timing;
  WarmTimes warm_times;
  /// How much slower than its rate the link has proved, with compute running beside it.
  double link_slowdown = 1;
};

/// Remembers recent steps, and narrows down, op by op, which of them the open step resembles.
class PlanCache {
 public:
  static constexpr std::size_t kMostSteps = 48;
  static constexpr std::int64_t kMostOps = 1'000'000;

  void begin_step();
  /// Before op `op` runs, and after.
  void match_op(planner::OpId op, std::uint64_t hash);
  void match_outputs(planner::OpId op, const OpSignature& signature);
  void match_end(planner::OpId op_count);

  /// Some known step ran the same ops so far, whatever their sizes.
  [[nodiscard]] bool is_familiar() const { return !candidates_.empty(); }
  [[nodiscard]] bool is_distrusted(planner::OpId op) const;
  /// Whether a step with these very ops has been planned before, at any size.
  [[nodiscard]] bool has_planned_alike() const;

  /// The known step has the same ops so far, each at least as large, and is not so much larger
  /// that its plan would waste time.
  [[nodiscard]] bool suits(const KnownStep& step) const;
  /// The smallest that suits, or null.
  [[nodiscard]] KnownStep* best_match() const;

  /// Both end the matching. `replaced` may be null.
  KnownStep& add(Recording recording, const KnownStep* replaced);
  void mark_used(const KnownStep& step);

  /// The one that the last complete step was, or followed. Null if there is none.
  [[nodiscard]] const KnownStep* newest() const {
    return steps_.empty() ? nullptr : &steps_.front();
  }
  [[nodiscard]] std::size_t size() const { return steps_.size(); }

 private:
  struct Candidate {
    KnownStep* step;
    std::int64_t output_bytes = 0;
    bool is_large_enough = true;
  };

  [[nodiscard]] bool suits(const Candidate& candidate) const;

  /// Most recently used first.
  std::list<KnownStep> steps_;
  std::vector<Candidate> candidates_;
  std::int64_t output_bytes_ = 0;
};

}  // namespace ebbtide::runtime

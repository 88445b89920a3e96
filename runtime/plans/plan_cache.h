#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "runtime/plans/known_step.h"

namespace ebbtide::runtime {

/// Remembers recent steps, and narrows down which of them the open step resembles. Those are the
/// candidates.
class PlanCache {
 public:
  static constexpr std::size_t kMostSteps = 48;
  static constexpr std::int64_t kMostOps = 1'000'000;

  void begin_step(std::int64_t gradient_bytes);
  /// Catches up with the ops that have run. It may be called as seldom as the caller likes.
  void match(const Signature& open_step);
  /// These two need it to have caught up. They match the op that comes next, or that none does.
  void match_next(const OpIdentity& op);
  void match_end();

  /// Whether some known step ran the same ops so far, whatever their sizes.
  [[nodiscard]] bool is_familiar() const { return !candidates_.empty(); }
  /// Of the op that match_next() was given.
  [[nodiscard]] bool is_next_op_distrusted() const;
  /// Whether a step with the same ops so far has needed a plan before, at any size.
  [[nodiscard]] bool has_planned_alike(const KnownStep& step) const;

  /// Of the candidates that are large enough but not much larger, the smallest; null if there is
  /// none. Before the end, they must also have opened with the same gradients.
  [[nodiscard]] KnownStep* best_match() const;

  // These end the matching. Each takes the step as the one that has just run.

  void add(Recording recording, bool has_evicted);
  void replace(KnownStep& step, Recording recording);
  void mark_used(KnownStep& step);
  /// Between steps.
  void clear() {
    candidates_.clear();
    steps_.clear();
  }

  /// The one that the last complete step was, or followed. Null if there is none.
  [[nodiscard]] const KnownStep* newest() const {
    return steps_.empty() ? nullptr : &steps_.front();
  }
  [[nodiscard]] std::size_t size() const { return steps_.size(); }

 private:
  struct Candidate {
    KnownStep* step;
    bool has_same_gradients;
    bool is_large_enough = true;

    [[nodiscard]] const Signature& signature() const { return step->recording->signature; }
  };

  void share_distrust(const KnownStep& source);

  /// The most recently used comes first.
  std::list<KnownStep> steps_;
  std::uint64_t last_id_ = 0;
  /// The one that is expected, going by the order of earlier steps, comes first.
  std::vector<Candidate> candidates_;
  std::int64_t gradient_bytes_ = 0;
  planner::OpId matched_ops_ = 0;
  OpSignature last_matched_;
  bool is_at_end_ = false;
};

}  // namespace ebbtide::runtime

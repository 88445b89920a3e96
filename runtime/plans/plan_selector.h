#pragma once

#include <cstdint>
#include <memory>

#include "runtime/execute/program_runner.h"
#include "runtime/plans/plan_cache.h"
#include "runtime/plans/plan_source.h"

namespace ebbtide::runtime {

/// Picks the plan that the open step follows, leaves it when the step goes another way, and
/// decides what is remembered of the step.
class PlanSelector {
 public:
  struct Outcome {
    bool has_evicted = false;
    std::int64_t peak_bytes = 0;
    double seconds = 0;
  };

  PlanSelector(Recorder& recorder, const BudgetKeeper& keeper, ProgramRunner& runner,
               PlanCache& cache, PlanSource& source)
      : recorder_(recorder), keeper_(keeper), runner_(runner), cache_(cache), source_(source) {}

  void begin_step(std::int64_t opening_bytes, std::int64_t gradient_bytes);
  /// Afterwards the runner either expects this op or is stopped.
  void before_op(const OpIdentity& op) {
    if (!runner_.is_running() || !runner_.expects(op)) choose_for_next_op(op);
  }
  /// Call it after each op, apart from those that stand for inputs.
  void after_op();
  /// Backward has begun, so it is too late for a search to help this step.
  void note_backward() { searches_left_ = 0; }
  /// The online policy has had to bring a value back.
  void note_miss() { has_missed_ = true; }
  void leave_plan();
  /// For a step that was logged throughout, ran a backward and did not fail. Any other step
  /// teaches nothing, and only leaves its plan.
  void learn_from_step(const Outcome& outcome, const ReadTimes& read_times);

  /// The open step so far, with the details of the ops that a plan has vouched for.
  [[nodiscard]] Recording record() const { return recorder_.build(followed_.get()); }

  [[nodiscard]] std::int64_t opening_bytes() const { return opening_bytes_; }
  /// Whether the times of the ops are of any use: there is no plan, or it waits to be tuned.
  [[nodiscard]] bool wants_times() const { return !runner_.is_running() || is_timed_; }
  /// Whether the step checks its plan against what each op really takes.
  [[nodiscard]] bool measures_every_op() const { return is_measured_; }
  /// It needs a running program.
  [[nodiscard]] std::int64_t predicted_peak_bytes() const { return predicted_peak_bytes_; }

 private:
  void choose_for_next_op(const OpIdentity& op);
  void choose_plan();
  void start(const StepPlan& plan);
  [[nodiscard]] bool has_intervened() const { return has_missed_ || keeper_.has_evicted(); }
  [[nodiscard]] bool is_misdescribed(const Outcome& outcome) const;
  void record_again(KnownStep& step);
  void collect_times(const KnownStep& step, const ReadTimes& read_times);

  Recorder& recorder_;
  const BudgetKeeper& keeper_;
  ProgramRunner& runner_;
  PlanCache& cache_;
  PlanSource& source_;

  /// The known step that the open one is taken for, and its plan. With no program, the online
  /// policy runs the step.
  KnownStep* chosen_ = nullptr;
  std::shared_ptr<StepPlan> plan_;
  /// Of the last plan that ran. It has the details of the ops that were logged without any.
  std::shared_ptr<const Recording> followed_;
  std::int64_t opening_bytes_ = 0;
  std::int64_t predicted_peak_bytes_ = 0;
  int searches_left_ = 0;
  bool is_timed_ = false;
  bool is_measured_ = false;
  bool has_compared_sizes_ = false;
  bool has_missed_ = false;
  bool has_started_late_ = false;
  bool is_too_late_ = false;
};

}  // namespace ebbtide::runtime

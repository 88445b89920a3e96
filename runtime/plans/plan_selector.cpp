#include "runtime/plans/plan_selector.h"

#include <algorithm>
#include <utility>

namespace ebbtide::runtime {
namespace {

constexpr int kMostSearchesPerStep = 2;
constexpr double kLowestExpectedPeak = 0.975;
// After this many new recordings, a step keeps the plan that it has.
constexpr std::int32_t kMostFailures = 4;

}  // namespace

void PlanSelector::begin_step(std::int64_t opening_bytes, std::int64_t gradient_bytes) {
  cache_.begin_step(gradient_bytes);
  source_.begin_step();
  followed_.reset();
  opening_bytes_ = opening_bytes;
  searches_left_ = kMostSearchesPerStep;
  has_compared_sizes_ = has_missed_ = has_started_late_ = is_too_late_ = false;
}

void PlanSelector::leave_plan() {
  runner_.stop();
  chosen_ = nullptr;
  plan_.reset();
}

void PlanSelector::choose_for_next_op(const OpIdentity& op) {
  cache_.match(recorder_.signature());
  cache_.match_next(op);
  if (chosen_ != nullptr) choose_plan();
}

void PlanSelector::after_op() {
  if (runner_.is_running()) {
    const ProgramRunner::Fit fit = runner_.fit_of_last_op();
    if (fit == ProgramRunner::Fit::kExact) return;
    // Where the step first proves smaller, another plan may suit it better.
    if (fit == ProgramRunner::Fit::kSmaller &&
        (std::exchange(has_compared_sizes_, true) || runner_.has_acted())) {
      return;
    }
    if (fit == ProgramRunner::Fit::kNone) leave_plan();
  }
  cache_.match(recorder_.signature());
  choose_plan();
}

void PlanSelector::choose_plan() {
  KnownStep* best = is_too_late_ ? nullptr : cache_.best_match();
  if (best == chosen_) return;
  leave_plan();
  if (best == nullptr) return;
  chosen_ = best;
  plan_ = source_.find(*best, opening_bytes_);
  if (!plan_ && searches_left_-- > 0) {
    plan_ = source_.make(*best, opening_bytes_, cache_.has_planned_alike(*best));
  }
  if (!plan_ || !plan_->program) return;
  is_too_late_ = !ProgramRunner::can_start(plan_->program->plan, recorder_.op_count());
  is_too_late_ ? leave_plan() : start(*plan_);
}

void PlanSelector::start(const StepPlan& plan) {
  const auto& actions = plan.program->plan.actions;
  has_started_late_ =
      has_intervened() || (!actions.empty() && actions.front().before_op < recorder_.op_count());
  predicted_peak_bytes_ = plan.program->plan.peak_bytes + opening_bytes_ - plan.opening_bytes;
  is_timed_ = plan.wants_times();
  is_measured_ = is_timed_ || chosen_->wants_measuring;
  followed_ = chosen_->recording;
  runner_.start(plan.program, chosen_->wants_measuring);
}

/// Whether the step no longer holds what it held when it was recorded: more, or much less.
bool PlanSelector::is_misdescribed(const Outcome& outcome) const {
  if (!plan_ || !plan_->is_searched || has_started_late_) return false;
  // With no plan that stays below the aim, the online policy is sure to step in. But a first step
  // holds more than later ones, so it is worth one more try.
  if (!plan_->program || plan_->program->plan.peak_bytes > keeper_.aim_bytes()) {
    return chosen_->failures == 0;
  }
  return runner_.is_running() &&
         (has_intervened() || static_cast<double>(outcome.peak_bytes) <
                                  kLowestExpectedPeak * static_cast<double>(predicted_peak_bytes_));
}

void PlanSelector::learn_from_step(const Outcome& outcome, const ReadTimes& read_times) {
  const Signature& seen = recorder_.signature();
  const bool was_planned = runner_.is_running() && runner_.is_at_end();
  KnownStep* known = chosen_;
  if (!was_planned) {
    cache_.match(seen);
    cache_.match_end();
    known = cache_.best_match();
  }
  source_.note_step(known, outcome.seconds, was_planned);
  if (known == nullptr) {
    Recording recording = record();
    complete_times(recording.graph, read_times);
    return cache_.add(std::move(recording), outcome.has_evicted);
  }

  const bool is_as_chosen = known == chosen_ && !seen.ops.empty() &&
                            seen.ops.back().total_output_bytes ==
                                known->recording->signature.ops.back().total_output_bytes;
  if (is_as_chosen) {
    const bool is_wrong = is_misdescribed(outcome) && known->failures < kMostFailures;
    // Only a step that was polled at every op knows when the program really lets go.
    known->wants_measuring = is_wrong && !runner_.polls_every_op();
    if (is_wrong && !known->wants_measuring) return record_again(*known);
    if (was_planned) collect_times(*known, read_times);
  }
  cache_.mark_used(*known);
}

void PlanSelector::record_again(KnownStep& step) {
  Recording recording = record();
  const planner::Graph timed = step.graph_opening_with(0);
  for (planner::OpId op = 0; op < recording.signature.op_count(); ++op) {
    recording.graph.ops[op].seconds = timed.ops[op].seconds;
  }
  ++step.failures;
  step.was_recorded_without_evicting = false;
  cache_.replace(step, std::move(recording));
}

void PlanSelector::collect_times(const KnownStep& step, const ReadTimes& read_times) {
  if (!plan_->steps_before_timing) return;
  if (*plan_->steps_before_timing > 0) {
    --*plan_->steps_before_timing;
    return;
  }
  if (is_timed_) plan_->warm_times.add_step(recorder_.op_seconds(), read_times);
  source_.tune(step, plan_);
}

}  // namespace ebbtide::runtime

#include "runtime/plans/navigator.h"

#include <algorithm>
#include <utility>

namespace ebbtide::runtime {
namespace {

constexpr int kMostPlansPerStep = 2;
constexpr double kLowestExpectedPeak = 0.975;
// After this many new recordings, a step keeps the plan that it has.
constexpr std::int32_t kMostFailures = 4;

}  // namespace

void Navigator::begin_step(std::int64_t opening_bytes) {
  cache_.begin_step();
  opening_bytes_ = opening_bytes;
  plans_tried_ = 0;
  has_intervened_ = has_started_late_ = is_too_late_ = false;
}

void Navigator::leave_plan() {
  follower_.stop();
  chosen_ = nullptr;
}

void Navigator::before_op(planner::OpId op, std::uint64_t hash) {
  cache_.match_op(op, hash);
  if (chosen_ != nullptr && !cache_.suits(*chosen_)) {
    leave_plan();
    choose_plan(op);
  }
  follower_.advance(op);
}

void Navigator::note_outputs(planner::OpId op, const OpSignature& signature) {
  cache_.match_outputs(op, signature);
}

void Navigator::choose_plan(planner::OpId op_count) {
  if (chosen_ != nullptr && follower_.has_acted() && cache_.suits(*chosen_)) return;
  KnownStep* best = cache_.best_match();
  if (best == chosen_) return;
  leave_plan();
  if (best == nullptr || is_too_late_) return;
  if (!source_.is_up_to_date(*best, opening_bytes_)) {
    if (++plans_tried_ > kMostPlansPerStep) return;
    // A shape that is one of many may never come again.
    const bool is_one_of_many = !best->planned_opening_bytes && cache_.has_planned_alike();
    source_.plan(*best, opening_bytes_,
                 is_one_of_many ? planner::Effort::kQuick : planner::Effort::kFull);
  }
  if (best->plan) {
    is_too_late_ = !Follower::can_start(*best->plan, op_count);
    if (is_too_late_) return;
    const auto& actions = best->plan->actions;
    has_started_late_ =
        has_intervened_ || (!actions.empty() && actions.front().before_op < op_count);
    follower_.start(*best->plan, best->recording.graph.value_count());
  }
  chosen_ = best;
}

const planner::Plan* Navigator::plan() const {
  return follower_.is_following() && chosen_->plan ? &*chosen_->plan : nullptr;
}

bool Navigator::wants_times() const {
  return plan() == nullptr ||
         (chosen_->steps_before_timing == 0 && chosen_->warm_times.wants_step());
}

std::int64_t Navigator::predicted_peak_bytes() const {
  if (plan() == nullptr) return 0;
  return plan()->peak_bytes + opening_bytes_ - chosen_->recording.opening_bytes;
}

void Navigator::end_step(Recording recording, const Outcome& outcome, const ReadTimes& read_times) {
  const KnownStep* followed = plan() == nullptr ? nullptr : chosen_;
  // The step no longer holds what it held when it was recorded: more, or much less.
  const bool is_misdescribed =
      chosen_ != nullptr && !has_started_late_ &&
      (!chosen_->plan || has_intervened_ ||
       static_cast<double>(outcome.peak_bytes) <
           kLowestExpectedPeak * static_cast<double>(predicted_peak_bytes()));
  leave_plan();
  if (!outcome.is_complete) return;

  cache_.match_end(static_cast<planner::OpId>(recording.signatures.size()));
  KnownStep* known = cache_.best_match();
  if (known == nullptr) {
    complete_times(recording.graph, read_times);
    cache_.add(std::move(recording), nullptr).is_ample = !outcome.has_evicted;
    return;
  }
  const bool is_same_size =
      std::ranges::equal(recording.signatures, known->recording.signatures, {},
                         &OpSignature::output_bytes, &OpSignature::output_bytes);
  if (!is_misdescribed || !is_same_size || known->failures >= kMostFailures) {
    cache_.mark_used(*known);
    if (known != followed || !is_same_size || !known->steps_before_timing) return;
    if (*known->steps_before_timing > 0) {
      --*known->steps_before_timing;
      return;
    }
    if (known->warm_times.wants_step() &&
        recording.graph.op_count() == known->recording.graph.op_count()) {
      known->warm_times.add_step(recording.graph, read_times);
    }
    source_.tune(*known);
    return;
  }
  for (planner::OpId op = 0; op < std::ssize(recording.signatures); ++op) {
    recording.graph.ops[op].seconds = known->recording.graph.ops[op].seconds;
  }
  const std::int32_t failures = known->failures + 1;
  cache_.add(std::move(recording), known).failures = failures;
}

}  // namespace ebbtide::runtime

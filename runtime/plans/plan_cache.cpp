#include "runtime/plans/plan_cache.h"

#include <algorithm>
#include <utility>

namespace ebbtide::runtime {
namespace {

constexpr std::size_t kMostGradientSizes = 8;

}  // namespace

void PlanCache::begin_step(std::int64_t gradient_bytes) {
  candidates_.clear();
  for (KnownStep& step : steps_) {
    candidates_.push_back(
        {&step, std::ranges::count(step.opening_gradient_bytes, gradient_bytes) > 0});
    if (step.id == steps_.front().next_id) {
      std::rotate(candidates_.begin(), candidates_.end() - 1, candidates_.end());
    }
  }
  gradient_bytes_ = gradient_bytes;
  matched_ops_ = 0;
  last_matched_ = {};
  is_at_end_ = false;
}

void PlanCache::match(const Signature& open_step) {
  if (matched_ops_ == open_step.op_count()) return;
  std::erase_if(candidates_, [&](Candidate& candidate) {
    const Signature& known = candidate.signature();
    for (planner::OpId op = matched_ops_; op < open_step.op_count(); ++op) {
      const OpSignature& seen = open_step.ops[op];
      if (!known.has_op(op, open_step.identity(op)) ||
          known.ops[op].value_count != seen.value_count) {
        return true;
      }
      if (known.ops[op].output_bytes < seen.output_bytes) candidate.is_large_enough = false;
    }
    return false;
  });
  matched_ops_ = open_step.op_count();
  last_matched_ = open_step.ops.back();
}

void PlanCache::match_next(const OpIdentity& op) {
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    return !candidate.signature().has_op(matched_ops_, op);
  });
}

void PlanCache::match_end() {
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    return candidate.signature().op_count() != matched_ops_;
  });
  is_at_end_ = true;
}

bool PlanCache::is_next_op_distrusted() const {
  return std::ranges::any_of(candidates_, [&](const Candidate& candidate) {
    return candidate.signature().ops[matched_ops_].is_distrusted;
  });
}

bool PlanCache::has_planned_alike(const KnownStep& step) const {
  return std::ranges::any_of(candidates_, [&](const Candidate& other) {
    return other.step != &step && !other.step->plans.empty() && !other.step->is_ample();
  });
}

KnownStep* PlanCache::best_match() const {
  KnownStep* best = nullptr;
  std::int64_t best_bytes = 0;
  for (const Candidate& candidate : candidates_) {
    if (!candidate.is_large_enough || (!candidate.has_same_gradients && !is_at_end_)) continue;
    const OpSignature known =
        matched_ops_ == 0 ? OpSignature() : candidate.signature().ops[matched_ops_ - 1];
    if (best != nullptr && known.total_output_bytes >= best_bytes) continue;
    if (!is_close_in_size(known, last_matched_) && !candidate.step->is_ample()) continue;
    best = candidate.step;
    best_bytes = known.total_output_bytes;
  }
  return best;
}

void PlanCache::add(Recording recording, bool has_evicted) {
  steps_.push_back({.id = ++last_id_, .was_recorded_without_evicting = !has_evicted});
  replace(steps_.back(), std::move(recording));
  std::int64_t op_count = 0;
  std::size_t step_count = 0;
  steps_.remove_if([&](const KnownStep& step) {
    op_count += step.recording->graph.op_count();
    ++step_count;
    return step_count > 1 && (step_count > kMostSteps || op_count > kMostOps);
  });
}

void PlanCache::replace(KnownStep& step, Recording recording) {
  step.recording = std::make_shared<Recording>(std::move(recording));
  step.plans.clear();
  share_distrust(step);
  mark_used(step);
}

/// A planned step looks at its own program alone. So an op that one step has shown to be unsafe is
/// marked in all others that run the same ops up to it.
void PlanCache::share_distrust(const KnownStep& source) {
  const Signature& seen = source.recording->signature;
  if (std::ranges::none_of(seen.ops, &OpSignature::is_distrusted)) return;
  for (KnownStep& step : steps_) {
    std::shared_ptr<Recording> changed;
    const Signature& known = step.recording->signature;
    for (planner::OpId op = 0; op < seen.op_count() && known.has_op(op, seen.identity(op)); ++op) {
      if (!seen.ops[op].is_distrusted || known.ops[op].is_distrusted) continue;
      if (!changed) changed = std::make_shared<Recording>(*step.recording);
      changed->signature.ops[op].is_distrusted = true;
      for (const planner::ValueId id : changed->graph.ops[op].outputs) {
        changed->graph.values[id].recomputable = false;
      }
    }
    if (!changed) continue;
    step.recording = std::move(changed);
    step.plans.clear();
  }
}

void PlanCache::mark_used(KnownStep& step) {
  candidates_.clear();
  std::vector<std::int64_t>& sizes = step.opening_gradient_bytes;
  std::erase(sizes, gradient_bytes_);
  if (sizes.size() == kMostGradientSizes) sizes.erase(sizes.begin());
  sizes.push_back(gradient_bytes_);
  steps_.front().next_id = step.id;
  steps_.splice(steps_.begin(), steps_, std::ranges::find(steps_, step.id, &KnownStep::id));
}

}  // namespace ebbtide::runtime

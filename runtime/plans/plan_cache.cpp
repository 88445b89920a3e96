#include "runtime/plans/plan_cache.h"

#include <algorithm>
#include <utility>

namespace ebbtide::runtime {
namespace {

// A plan for a step this much larger evicts more than it is worth.
constexpr double kLargestUsefulRatio = 1.12;

}  // namespace

void PlanCache::begin_step() {
  candidates_.clear();
  for (KnownStep& step : steps_) candidates_.push_back({&step});
  output_bytes_ = 0;
}

void PlanCache::match_op(planner::OpId op, std::uint64_t hash) {
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    const auto& signatures = candidate.step->recording.signatures;
    return op >= std::ssize(signatures) || signatures[op].hash != hash;
  });
}

void PlanCache::match_outputs(planner::OpId op, const OpSignature& signature) {
  output_bytes_ += signature.output_bytes;
  std::erase_if(candidates_, [&](Candidate& candidate) {
    const OpSignature& known = candidate.step->recording.signatures[op];
    candidate.output_bytes += known.output_bytes;
    if (known.output_bytes < signature.output_bytes) candidate.is_large_enough = false;
    return known.value_count != signature.value_count;
  });
}

void PlanCache::match_end(planner::OpId op_count) {
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    return std::ssize(candidate.step->recording.signatures) != op_count;
  });
}

bool PlanCache::is_distrusted(planner::OpId op) const {
  return std::ranges::any_of(candidates_, [&](const Candidate& candidate) {
    return candidate.step->recording.signatures[op].is_distrusted;
  });
}

bool PlanCache::has_planned_alike() const {
  return std::ranges::any_of(candidates_, [](const Candidate& candidate) {
    return candidate.step->planned_opening_bytes && !candidate.step->is_ample;
  });
}

bool PlanCache::suits(const Candidate& candidate) const {
  return candidate.is_large_enough &&
         (candidate.step->is_ample || static_cast<double>(candidate.output_bytes) <=
                                          kLargestUsefulRatio * static_cast<double>(output_bytes_));
}

bool PlanCache::suits(const KnownStep& step) const {
  const auto found = std::ranges::find(candidates_, &step, &Candidate::step);
  return found != candidates_.end() && suits(*found);
}

KnownStep* PlanCache::best_match() const {
  const Candidate* best = nullptr;
  for (const Candidate& candidate : candidates_) {
    if (suits(candidate) && (best == nullptr || candidate.output_bytes < best->output_bytes)) {
      best = &candidate;
    }
  }
  return best == nullptr ? nullptr : best->step;
}

KnownStep& PlanCache::add(Recording recording, const KnownStep* replaced) {
  candidates_.clear();
  steps_.push_front({.recording = std::move(recording)});
  std::int64_t op_count = 0;
  std::size_t step_count = 0;
  steps_.remove_if([&](const KnownStep& step) {
    if (&step == replaced) return true;
    op_count += step.recording.graph.op_count();
    ++step_count;
    return step_count > 1 && (step_count > kMostSteps || op_count > kMostOps);
  });
  return steps_.front();
}

void PlanCache::mark_used(const KnownStep& step) {
  candidates_.clear();
  const auto found = std::ranges::find(steps_, &step, [](const KnownStep& s) { return &s; });
  steps_.splice(steps_.begin(), steps_, found);
}

}  // namespace ebbtide::runtime

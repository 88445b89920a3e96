#include "planner/search/walks.h"

#include <array>
#include <utility>

#include "planner/search/checked_plan.h"
#include "planner/search/walk.h"

namespace ebbtide::planner {
namespace {

// The likeliest to be best come first.
constexpr std::array kPolicies{
    EvictionPolicy{.holds_checkpoints = false},
    EvictionPolicy{},
    EvictionPolicy{.holds_checkpoints = false, .holds_roots = false},
    EvictionPolicy{.neighbourhood_weight = 0.3, .holds_checkpoints = false},
    EvictionPolicy{.neighbourhood_weight = 0.3, .hidden_copy_weight = 0.1},
    EvictionPolicy{
        .neighbourhood_weight = 3, .hidden_copy_weight = 0.6, .holds_checkpoints = false},
};

// After this much work no more walks are started, for each effort.
constexpr std::int64_t kQuickWalksWork = 2'000'000;
constexpr std::int64_t kFullWalksWork = 25'000'000;
// While there is no plan, this many policies are tried whatever the work.
constexpr std::size_t kLeastPolicies = 3;
constexpr int kMostRetries = 16;

}  // namespace

Walks walk_with_each_policy(const Outlook& outlook, Effort effort, bool wants_start) {
  const std::int64_t most_work = effort == Effort::kQuick ? kQuickWalksWork : kFullWalksWork;
  Walks walks;
  double start_seconds = 0;
  std::int64_t work = 0;
  for (std::size_t index = 0; index < kPolicies.size(); ++index) {
    if (work > most_work && (walks.best || index >= kLeastPolicies)) break;
    std::vector<Need> kept_for;
    WalkResult result;
    for (int retry = 0; retry <= kMostRetries; ++retry) {
      result = walk(outlook, kPolicies.at(index), kept_for);
      work += result.work;
      if (walks.best || result.should_keep.empty() || work > most_work) break;
      kept_for.insert(kept_for.end(), result.should_keep.begin(), result.should_keep.end());
    }
    if (!result.histories) continue;
    Plan plan = checked_plan(outlook, *result.histories);
    if (wants_start && result.is_editable &&
        (walks.start.empty() || plan.step_seconds < start_seconds)) {
      walks.start = *std::move(result.histories);
      start_seconds = plan.step_seconds;
    }
    keep_faster(walks.best, std::move(plan));
  }
  return walks;
}

}  // namespace ebbtide::planner

#pragma once

#include <future>
#include <thread>

#include "runtime/plans/plan_search.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {

/// One search_for_plan on a thread of its own. Destroying it stops the search and waits for the
/// thread, and so does the exit of the process.
class BackgroundSearch {
 public:
  explicit BackgroundSearch(PlanRequest request);

  /// Returns whether the answer is ready.
  [[nodiscard]] bool wait_for(double seconds) const;
  /// It must be ready. Throws what the search threw.
  [[nodiscard]] const PlanAnswer& answer() const { return answer_.get(); }
  /// How long the search took, or has taken so far.
  [[nodiscard]] double seconds() const { return wait_for(0) ? seconds_ : running_.seconds(); }

 private:
  Stopwatch running_;
  double seconds_ = 0;
  std::shared_future<PlanAnswer> answer_;
  std::jthread thread_;
};

}  // namespace ebbtide::runtime

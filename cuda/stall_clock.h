#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "cuda/handles.h"

namespace ebbtide::cuda {

/// Adds up how long the compute stream waits for copies, without making the host wait.
class StallClock {
 public:
  /// Runs what holds `compute` up, between two timed events.
  void time(cudaStream_t compute, const std::function<void()>& hold_up);
  /// Since the last reset. Blocks until every wait so far is over.
  double seconds();
  /// Of the last period between two resets that has waits and is known to be over.
  double settled_seconds();
  void reset();

 private:
  struct Wait {
    Event start;
    Event end;
    std::int64_t period = 0;
  };

  void collect_finished();
  void collect_oldest();

  std::deque<Wait> pending_;
  std::vector<Wait> spare_;
  std::int64_t period_ = 0;
  /// The period that `seconds_` is of.
  std::int64_t collected_period_ = 0;
  double seconds_ = 0;
  double settled_seconds_ = 0;
};

}  // namespace ebbtide::cuda

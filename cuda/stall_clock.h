#pragma once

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
  /// Blocks until every wait so far is over.
  double seconds();
  void reset();

 private:
  struct Wait {
    Event start;
    Event end;
  };

  void collect_oldest();

  std::deque<Wait> pending_;
  std::vector<Wait> spare_;
  double seconds_ = 0;
};

}  // namespace ebbtide::cuda

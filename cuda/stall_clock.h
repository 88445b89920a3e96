#pragma once

#include <deque>
#include <vector>

#include "cuda/handles.h"

namespace ebbtide::cuda {

/// Adds up how long the compute stream waits for copies, without making the host wait.
class StallClock {
 public:
  /// Makes `compute` wait for `done`, between two timed events.
  void timed_wait(const Event& done, cudaStream_t compute);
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

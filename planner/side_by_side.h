#pragma once

#include <oneapi/tbb/parallel_for.h>

#include <cstddef>
#include <future>
#include <vector>

namespace ebbtide::planner {

/// Calls `work(index)` for each index below `count`, on as many threads as there are.
template <typename Work>
void side_by_side(std::size_t count, const Work& work) {
#ifdef __SANITIZE_THREAD__
  // TSan cannot see the ordering inside a stock oneTBB. This way it still checks the work itself.
  std::vector<std::future<void>> running;
  for (std::size_t index = 0; index < count; ++index) {
    running.push_back(std::async(std::launch::async, work, index));
  }
  for (std::future<void>& each : running) each.get();
#else
  tbb::parallel_for(std::size_t{0}, count, work);
#endif
}

}  // namespace ebbtide::planner

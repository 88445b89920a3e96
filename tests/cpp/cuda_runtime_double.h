// Linked in place of the CUDA runtime, so that cuda/ can be run, and made to fail, with no GPU.
// Every copy happens at once, in host memory: it shows nothing about ordering.
#pragma once

namespace ebbtide::cuda {

struct RuntimeDouble {
  bool can_pin = true;
  bool can_copy = true;
  /// Streams, events and allocations that have not been released.
  int live_handles = 0;
};

RuntimeDouble& runtime_double();

}  // namespace ebbtide::cuda

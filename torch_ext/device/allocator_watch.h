#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdint>
#include <limits>

namespace ebbtide::torch_ext {

/// Learns how full an accelerator can be made. The budget counts allocated memory, but what must
/// fit the card is reserved memory, which also holds the gaps between blocks.
class AllocatorWatch {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  /// Call as each step ends. `step_key` is equal for steps with the same ops and shapes.
  void end_step(const Stats& stats, std::int64_t peak_bytes, std::uint64_t step_key);
  /// A driver that spills has neither flushed nor refused, so the runtime has done it instead.
  void note_own_flush(bool was_enough) { ++(was_enough ? own_flushes_ : own_refusals_); }
  /// Counts from here, so that what happened between steps is held against none.
  void begin_step(const Stats& stats);

  [[nodiscard]] std::int64_t ceiling_bytes() const { return ceiling_bytes_; }

 private:
  std::int64_t ceiling_bytes_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t highest_peak_bytes_ = 0;
  std::int64_t own_flushes_ = 0;
  std::int64_t own_refusals_ = 0;
  std::int64_t opening_flushes_ = 0;
  std::int64_t opening_refusals_ = 0;
  std::uint64_t last_step_key_ = 0;
  int flushing_steps_ = 0;
  int calm_steps_ = 0;
};

}  // namespace ebbtide::torch_ext

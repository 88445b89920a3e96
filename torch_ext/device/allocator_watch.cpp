#include "torch_ext/device/allocator_watch.h"

#include <algorithm>
#include <utility>

namespace ebbtide::torch_ext {
namespace {

constexpr std::int64_t kNotchesPerPeak = 32;
// Lower than this, evictions cost more than the flushes that they would spare.
constexpr std::int64_t kMostNotches = 10;
// A step that repeats settles into the allocator's segments, unless there is no room for that.
constexpr int kMostFlushingSteps = 2;
// Whatever was short, another process perhaps, may have gone by then.
constexpr int kCalmStepsBeforeRising = 1000;

}  // namespace

void AllocatorWatch::begin_step(const Stats& stats) {
  own_flushes_ = own_refusals_ = 0;
  opening_flushes_ = stats.num_alloc_retries;
  opening_refusals_ = stats.num_ooms;
}

void AllocatorWatch::end_step(const Stats& stats, std::int64_t peak_bytes, std::uint64_t step_key) {
  const bool was_refused = stats.num_ooms + own_refusals_ > opening_refusals_;
  const bool has_flushed = was_refused || stats.num_alloc_retries + own_flushes_ > opening_flushes_;
  const bool is_repeat = std::exchange(last_step_key_, step_key) == step_key;
  flushing_steps_ = has_flushed && is_repeat ? flushing_steps_ + 1 : 0;
  calm_steps_ = has_flushed ? 0 : calm_steps_ + 1;
  highest_peak_bytes_ = std::max(highest_peak_bytes_, peak_bytes);
  const std::int64_t notch_bytes = highest_peak_bytes_ / kNotchesPerPeak;

  if (was_refused || flushing_steps_ >= kMostFlushingSteps) {
    ceiling_bytes_ = std::max(std::min(ceiling_bytes_, highest_peak_bytes_) - notch_bytes,
                              highest_peak_bytes_ - kMostNotches * notch_bytes);
    flushing_steps_ = 0;
  } else if (calm_steps_ == kCalmStepsBeforeRising) {
    const bool is_lifted = ceiling_bytes_ >= highest_peak_bytes_ + notch_bytes;
    ceiling_bytes_ =
        is_lifted ? std::numeric_limits<std::int64_t>::max() : ceiling_bytes_ + notch_bytes;
    calm_steps_ = 0;
  }
}

}  // namespace ebbtide::torch_ext

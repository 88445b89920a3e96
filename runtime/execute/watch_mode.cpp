#include "runtime/execute/watch_mode.h"

#include <utility>

namespace ebbtide::runtime {

void WatchMode::start_if_safe(std::int64_t input_bytes, std::int64_t opening_bytes) {
  input_bytes_ = input_bytes;
  opening_bytes_ = opening_bytes;
  is_on_ = has_begun_ = is_ready_ && !has_given_up_ && input_bytes <= known_input_bytes_;
}

void WatchMode::end_step(bool is_complete, const Stats& stats) {
  is_on_ = false;
  const bool was_watched = std::exchange(has_begun_, false);
  if (!is_complete) return;
  // A step that has outgrown what is known of it is recorded again.
  is_ready_ =
      stats.peak_bytes <= stats.predicted_peak_bytes && stats.kept_bytes <= allowance_bytes_;
  if (was_watched || !is_ready_ || input_bytes_ < known_input_bytes_) return;
  known_input_bytes_ = input_bytes_;
  rise_bytes_ = stats.predicted_peak_bytes - opening_bytes_;
}

}  // namespace ebbtide::runtime

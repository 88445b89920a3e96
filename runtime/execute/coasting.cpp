#include "runtime/execute/coasting.h"

#include <utility>

namespace ebbtide::runtime {

void Coasting::start_if_safe(std::int64_t input_bytes, std::int64_t opening_bytes) {
  input_bytes_ = input_bytes;
  opening_bytes_ = opening_bytes;
  is_on_ = has_begun_ = is_ready_ && !has_given_up_ && input_bytes <= known_input_bytes_;
}

void Coasting::end_step(bool is_complete, const Stats& stats) {
  is_on_ = false;
  const bool has_coasted = std::exchange(has_begun_, false);
  if (!is_complete) return;
  // A step that has outgrown what is known of it is recorded again.
  is_ready_ =
      stats.peak_bytes <= stats.predicted_peak_bytes && stats.kept_bytes <= allowance_bytes_;
  if (has_coasted || !is_ready_ || input_bytes_ < known_input_bytes_) return;
  known_input_bytes_ = input_bytes_;
  rise_bytes_ = stats.predicted_peak_bytes - opening_bytes_;
}

}  // namespace ebbtide::runtime

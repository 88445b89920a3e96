#pragma once

#include <ebbtide/stats.h>

#include <cstdint>

namespace ebbtide::runtime {

/// Decides when a step is only watched: its memory is counted and its saves are taken, but its ops
/// are not logged, which spares most of the bookkeeping. The budget is kept as ever, but what the
/// step saves meanwhile cannot be recomputed. So steps are watched only by a runtime that has never
/// evicted, and only while those saves are within an allowance.
class WatchMode {
 public:
  explicit WatchMode(std::int64_t allowance_bytes) : allowance_bytes_(allowance_bytes) {}

  /// Call it before the first op of a step. Inputs larger than any logged step's rule watching out.
  void start_if_safe(std::int64_t input_bytes, std::int64_t opening_bytes);
  void note_kept(std::int64_t kept_bytes) {
    if (is_on_ && kept_bytes > allowance_bytes_) give_up();
  }
  /// Ends watching, for this step and all later ones.
  void give_up() {
    is_on_ = false;
    has_given_up_ = true;
  }
  void end_step(bool is_complete, const Stats& stats);

  [[nodiscard]] bool is_on() const { return is_on_; }
  /// Whether some op of the open step was only watched, so that the log is of no use.
  [[nodiscard]] bool has_begun() const { return has_begun_; }
  [[nodiscard]] std::int64_t predicted_peak_bytes() const { return opening_bytes_ + rise_bytes_; }

 private:
  std::int64_t allowance_bytes_;
  std::int64_t input_bytes_ = 0;
  std::int64_t opening_bytes_ = 0;
  // These two are of the largest step that followed a plan.
  std::int64_t known_input_bytes_ = 0;
  std::int64_t rise_bytes_ = 0;
  bool is_ready_ = false;
  bool is_on_ = false;
  bool has_begun_ = false;
  bool has_given_up_ = false;
};

}  // namespace ebbtide::runtime

#pragma once

#include <ebbtide/stats.h>

#include <cstdint>

namespace ebbtide::runtime {

/// Decides when a step coasts: its ops go unrecorded, which spares most of the bookkeeping. The
/// budget is kept as ever, but what the step saves meanwhile cannot be recomputed. So only a
/// runtime that has never evicted coasts, and only while those saves are within an allowance.
class Coasting {
 public:
  explicit Coasting(std::int64_t allowance_bytes) : allowance_bytes_(allowance_bytes) {}

  /// Before the first op of a step. Inputs larger than any recorded ones rule it out.
  void start_if_safe(std::int64_t input_bytes, std::int64_t opening_bytes);
  void note_kept(std::int64_t kept_bytes) {
    if (is_on_ && kept_bytes > allowance_bytes_) give_up();
  }
  /// For this step and all later ones.
  void give_up() {
    is_on_ = false;
    has_given_up_ = true;
  }
  void end_step(bool is_complete, const Stats& stats);

  [[nodiscard]] bool is_on() const { return is_on_; }
  /// The open step has unrecorded ops, so its recording is of no use.
  [[nodiscard]] bool has_begun() const { return has_begun_; }
  [[nodiscard]] std::int64_t predicted_peak_bytes() const { return opening_bytes_ + rise_bytes_; }

 private:
  std::int64_t allowance_bytes_;
  std::int64_t input_bytes_ = 0;
  std::int64_t opening_bytes_ = 0;
  // Of the last step that followed a plan.
  std::int64_t known_input_bytes_ = 0;
  std::int64_t rise_bytes_ = 0;
  bool is_ready_ = false;
  bool is_on_ = false;
  bool has_begun_ = false;
  bool has_given_up_ = false;
};

}  // namespace ebbtide::runtime

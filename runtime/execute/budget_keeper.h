#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>

#include "runtime/execute/online_policy.h"

namespace ebbtide::runtime {

/// Everything that could be evicted has been, and it is not enough.
class OverBudget : public std::exception {
 public:
  OverBudget(std::int64_t used, std::int64_t wanted) : used_bytes(used), wanted_bytes(wanted) {}
  [[nodiscard]] const char* what() const noexcept override { return "ebbtide: over budget"; }

  std::int64_t used_bytes;
  std::int64_t wanted_bytes;
};

/// Evicts until an allocation fits, and measures peaks.
class BudgetKeeper {
 public:
  struct Room {
    bool is_enough = true;
    bool has_evicted = false;
  };

  /// `look` brings the list of evictable values up to date.
  BudgetKeeper(Device& device, OnlinePolicy& policy, std::int64_t budget_bytes,
               std::function<void()> look, std::function<bool(std::int64_t)> shed_elsewhere)
      : device_(device),
        policy_(policy),
        budget_bytes_(budget_bytes),
        look_(std::move(look)),
        shed_elsewhere_(std::move(shed_elsewhere)) {}

  /// Values from before `first_tick` belong to earlier steps. `unknown_bytes` is kept free, where
  /// evictions allow, for memory that the step will only later turn out to be using.
  void begin_step(std::int64_t first_tick, std::int64_t unknown_bytes);
  void set_first_tick(std::int64_t tick) { first_tick_ = tick; }
  void set_unknown_bytes(std::int64_t bytes) { unknown_bytes_ = bytes; }
  /// A plan has made its own allowance for unknown memory.
  void set_is_planned(bool is_planned) { is_planned_ = is_planned; }

  Room make_room(std::int64_t bytes);
  bool has_room(std::int64_t bytes) { return device_.used_bytes() + bytes <= aim_bytes_; }
  /// Evicts at least this much whatever the budget says, if it can. Returns whether anything went.
  bool shed(std::int64_t bytes);

  /// Of an allocation that is certain to follow.
  void note_allocation(std::int64_t bytes);
  void note_peak(std::int64_t bytes) { peak_bytes_ = std::max(peak_bytes_, bytes); }
  /// Memory that was in use all along has only now been counted.
  void note_late_bytes(std::int64_t bytes);
  [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_; }

  /// Measures one op as if nothing had been evicted while it ran.
  void begin_op();
  [[nodiscard]] std::int64_t op_rise_bytes() const { return op_rise_bytes_; }
  [[nodiscard]] double op_eviction_seconds() const { return op_eviction_seconds_; }

 private:
  bool evict_down_to(std::int64_t wished_bytes, std::int64_t required_bytes);

  Device& device_;
  OnlinePolicy& policy_;
  std::int64_t budget_bytes_;
  std::function<void()> look_;
  std::function<bool(std::int64_t)> shed_elsewhere_;
  std::int64_t aim_bytes_ = budget_bytes_;
  std::int64_t first_tick_ = 0;
  std::int64_t unknown_bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
  std::int64_t op_floor_bytes_ = 0;
  std::int64_t op_rise_bytes_ = 0;
  double op_eviction_seconds_ = 0;
  bool is_planned_ = false;
  bool is_evicting_ = false;
};

}  // namespace ebbtide::runtime

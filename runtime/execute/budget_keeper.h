#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <utility>

#include "planner/planner.h"
#include "runtime/execute/evictor.h"
#include "runtime/execute/held_values.h"
#include "runtime/execute/release_poller.h"

namespace ebbtide::runtime {

/// Everything that could be evicted has been, and it is not enough.
class OverBudget : public std::exception {
 public:
  OverBudget(std::int64_t used, std::int64_t wanted) : used_bytes(used), wanted_bytes(wanted) {}
  [[nodiscard]] const char* what() const noexcept override { return "ebbtide: over budget"; }

  std::int64_t used_bytes;
  std::int64_t wanted_bytes;
};

/// What the keeper needs to know of the world outside the engine.
struct BudgetTerms {
  /// Every allocation is announced before it happens. If not, room is made ahead of each op.
  bool sees_allocations = true;
  /// Asked when the budget cannot be kept: does going over it do less harm than stopping now?
  std::function<bool()> may_exceed = [] { return false; };
  /// Asks whatever else shares the device to free this much. Returns whether anything went.
  std::function<bool(std::int64_t bytes)> evict_elsewhere = [](std::int64_t) { return false; };
  /// The last resort: asks for this much of the memory of weights, gradients and optimizer state.
  /// Unless `is_certain`, the step may well fit without it. Returns whether any has gone.
  std::function<bool(std::int64_t bytes, bool is_certain)> evict_state = [](std::int64_t, bool) {
    return false;
  };
};

/// Evicts until an allocation fits, and measures peaks.
class BudgetKeeper {
 public:
  BudgetKeeper(Device& device, const Residency& residency, ReleasePoller& releases,
               Evictor& evictor, HeldValues& held, std::int64_t budget_bytes, BudgetTerms terms)
      : device_(device),
        residency_(residency),
        releases_(releases),
        evictor_(evictor),
        held_(held),
        budget_bytes_(budget_bytes),
        terms_(std::move(terms)) {}

  /// Values from before `first_tick` belong to earlier steps. `unknown_bytes` is kept free, where
  /// evictions allow, for memory that the step will only later turn out to be using.
  void begin_step(std::int64_t first_tick, std::int64_t opening_bytes, std::int64_t unknown_bytes);
  /// From here on, all values belong to earlier steps.
  void end_step(std::int64_t tick);
  /// The step has shown what it uses, so no more than this is kept free from here on.
  void limit_unknown_bytes(std::int64_t bytes) { unknown_bytes_ = std::min(unknown_bytes_, bytes); }
  /// A plan has made its own allowance for unknown memory.
  void set_is_planned(bool is_planned) { is_planned_ = is_planned; }

  /// Makes room for `likely_bytes` as far as it can. Throws OverBudget if not even `certain_bytes`
  /// fit.
  void make_room(std::int64_t certain_bytes, std::int64_t likely_bytes) {
    fit(certain_bytes, likely_bytes);
  }
  /// Goes as far as for memory that is certain, but never throws OverBudget.
  void try_to_make_room(std::int64_t bytes);
  /// Whether this much more fits if all is evicted that the program does not hold. Without a plan
  /// it finds out by making the room. With one it leaves that to the plan, and may say yes wrongly.
  /// A near miss counts as a fit if taking smaller values from the program would make up for it.
  bool can_fit(std::int64_t bytes);
  /// What is in use apart from the values that the runtime alone holds.
  std::int64_t unevictable_bytes();
  /// Makes room for an allocation that is about to happen, and counts it.
  void before_allocation(std::int64_t bytes);
  /// The same for what the runtime itself is about to run, where allocations are not announced.
  void reserve(std::int64_t certain_bytes, std::int64_t likely_bytes);
  /// Evicts this much whatever the budget says, if it can. Returns whether anything went.
  bool evict(std::int64_t bytes, bool may_evict_state);

  [[nodiscard]] bool is_planned() const { return is_planned_; }
  [[nodiscard]] bool sees_allocations() const { return terms_.sees_allocations; }
  /// The budget, less the device's headroom.
  [[nodiscard]] std::int64_t aim_bytes() const { return aim_bytes_; }
  /// Up to this level nothing is evicted.
  [[nodiscard]] std::int64_t eviction_level_bytes() const {
    return aim_bytes_ - std::max(is_planned_ ? 0 : unknown_bytes_, uncounted_bytes());
  }
  /// How much room is left for the device's uncounted memory. More than half of the budget is taken
  /// for the process's other work. Near the floor, deeper evictions could make the step fail.
  [[nodiscard]] std::int64_t uncounted_bytes() const {
    return has_been_near_floor_ ? pressing_uncounted_bytes() : uncounted_up_to(budget_bytes_ / 2);
  }
  /// The part of that for which even held values are moved, and ops are split.
  [[nodiscard]] std::int64_t pressing_uncounted_bytes() const {
    return uncounted_up_to(planner::margin_bytes(budget_bytes_));
  }
  /// Whether the step has had to look for something to evict, and whether it has found any.
  [[nodiscard]] bool has_run_short() const { return has_run_short_; }
  [[nodiscard]] bool has_evicted() const { return has_evicted_; }

  void note_peak(std::int64_t bytes) { peak_bytes_ = std::max(peak_bytes_, bytes); }
  /// Memory that was in use all along has only now been counted.
  void note_late_bytes(std::int64_t bytes);
  [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_; }

  /// Starts measuring one op, as if nothing were evicted while it runs.
  void begin_op(std::int64_t used_bytes);
  [[nodiscard]] std::int64_t op_rise_bytes() const { return op_rise_bytes_; }
  [[nodiscard]] double op_eviction_seconds() const { return op_eviction_seconds_; }

 private:
  /// An accelerator keeps this much free for the runtime's own reductions, which check contents.
  [[nodiscard]] std::int64_t checking_bytes() const {
    return std::min(device_.headroom().rounding_bytes, planner::margin_bytes(budget_bytes_));
  }
  [[nodiscard]] std::int64_t uncounted_up_to(std::int64_t most_bytes) const {
    const std::int64_t bytes = device_.uncounted_bytes();
    return bytes <= most_bytes ? bytes : 0;
  }
  /// Both return the memory in use afterwards.
  std::int64_t try_to_fit(std::int64_t bytes);
  std::int64_t fit(std::int64_t certain_bytes, std::int64_t likely_bytes);
  std::int64_t evict_down_to(std::int64_t used_bytes, std::int64_t wished_bytes,
                             std::int64_t required_bytes);

  Device& device_;
  const Residency& residency_;
  ReleasePoller& releases_;
  Evictor& evictor_;
  HeldValues& held_;
  std::int64_t budget_bytes_;
  BudgetTerms terms_;
  std::int64_t aim_bytes_ = budget_bytes_;
  std::int64_t first_tick_ = 0;
  std::int64_t unknown_bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
  std::int64_t op_floor_bytes_ = 0;
  std::int64_t op_rise_bytes_ = 0;
  double op_eviction_seconds_ = 0;
  bool is_planned_ = false;
  bool is_evicting_ = false;
  bool has_run_short_ = false;
  bool has_evicted_ = false;
  bool has_been_near_floor_ = false;
};

}  // namespace ebbtide::runtime

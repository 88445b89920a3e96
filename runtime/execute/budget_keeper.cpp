#include "runtime/execute/budget_keeper.h"

#include "runtime/support/scope_exit.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {

void BudgetKeeper::begin_step(std::int64_t first_tick, std::int64_t opening_bytes,
                              std::int64_t unknown_bytes) {
  first_tick_ = first_tick;
  unknown_bytes_ = unknown_bytes;
  has_run_short_ = has_evicted_ = false;
  aim_bytes_ = device_.headroom().aim_bytes(budget_bytes_, 1);
  peak_bytes_ = opening_bytes;
}

void BudgetKeeper::end_step(std::int64_t tick) {
  first_tick_ = tick;
  unknown_bytes_ = 0;
}

std::int64_t BudgetKeeper::evict_down_to(std::int64_t used_bytes, std::int64_t wished_bytes,
                                         std::int64_t required_bytes) {
  if (std::exchange(is_evicting_, true)) return used_bytes;
  const Stopwatch evicting;
  const std::int64_t before_bytes = used_bytes;
  const ScopeExit done([&] {
    is_evicting_ = false;
    op_floor_bytes_ -= before_bytes - used_bytes;
    op_eviction_seconds_ += evicting.seconds();
  });
  has_run_short_ = true;
  releases_.poll_all();
  device_.recount();
  used_bytes = device_.used_bytes();
  const auto note_eviction = [&] {
    has_evicted_ = true;
    used_bytes = device_.used_bytes();
  };
  while (used_bytes > wished_bytes && evictor_.evict_one()) note_eviction();
  while (used_bytes > required_bytes && (terms_.evict_elsewhere(used_bytes - required_bytes) ||
                                         evictor_.evict_as_last_resort(first_tick_))) {
    note_eviction();
  }
  return used_bytes;
}

std::int64_t BudgetKeeper::try_to_fit(std::int64_t bytes) {
  const std::int64_t used_bytes = device_.used_bytes();
  if (used_bytes + bytes > eviction_level_bytes() && uncounted_bytes() > 0 &&
      !has_been_near_floor_ && !is_evicting_) {
    constexpr std::int64_t kNearsPerBudget = 8;
    has_been_near_floor_ = unevictable_bytes() + bytes + uncounted_bytes() >
                           budget_bytes_ - budget_bytes_ / kNearsPerBudget;
  }
  const std::int64_t wished_bytes = eviction_level_bytes() - bytes;
  return used_bytes <= wished_bytes
             ? used_bytes
             : evict_down_to(used_bytes, wished_bytes, budget_bytes_ - checking_bytes() - bytes);
}

std::int64_t BudgetKeeper::fit(std::int64_t certain_bytes, std::int64_t likely_bytes) {
  const std::int64_t bytes = std::max(certain_bytes, likely_bytes);
  std::int64_t used_bytes = try_to_fit(bytes);
  // What the program holds leaves only where the step would otherwise fail.
  while (used_bytes + certain_bytes + pressing_uncounted_bytes() + checking_bytes() >
             budget_bytes_ &&
         !is_evicting_ && held_.take_one()) {
    used_bytes = try_to_fit(bytes);
  }
  if (used_bytes + bytes > aim_bytes_ && !is_evicting_ &&
      terms_.evict_state(used_bytes + bytes - aim_bytes_,
                         used_bytes + certain_bytes > budget_bytes_)) {
    const std::int64_t before_bytes = std::exchange(used_bytes, device_.used_bytes());
    op_floor_bytes_ -= before_bytes - used_bytes;
  }
  if (used_bytes + certain_bytes > budget_bytes_ && !terms_.may_exceed()) {
    throw OverBudget(used_bytes, certain_bytes);
  }
  return used_bytes;
}

void BudgetKeeper::try_to_make_room(std::int64_t bytes) {
  try {
    fit(bytes, bytes);
  } catch (const OverBudget&) {  // NOLINT(bugprone-empty-catch): it may well need less.
  }
}

std::int64_t BudgetKeeper::unevictable_bytes() {
  releases_.poll_all();
  device_.recount();
  std::int64_t bytes = device_.used_bytes();
  for (const Value* value : residency_.evictable()) bytes -= value->graph_bytes();
  return bytes;
}

bool BudgetKeeper::can_fit(std::int64_t bytes) {
  constexpr std::int64_t kNearMissesPerOp = 4;
  const std::int64_t room_bytes = budget_bytes_ - pressing_uncounted_bytes();
  const std::int64_t missing_bytes = unevictable_bytes() + bytes - room_bytes;
  if (missing_bytes > 0) {
    return missing_bytes <= bytes / kNearMissesPerOp &&
           missing_bytes <= held_.takeable_bytes(bytes / kNearMissesPerOp);
  }
  return is_planned_ || try_to_fit(bytes) + bytes <= room_bytes;
}

void BudgetKeeper::before_allocation(std::int64_t bytes) {
  const std::int64_t level_bytes = fit(bytes, bytes) + bytes;
  note_peak(level_bytes);
  op_rise_bytes_ = std::max(op_rise_bytes_, level_bytes - op_floor_bytes_);
}

void BudgetKeeper::reserve(std::int64_t certain_bytes, std::int64_t likely_bytes) {
  if (sees_allocations()) return;
  const auto slack_bytes = static_cast<std::int64_t>(device_.headroom().rounding_share *
                                                     static_cast<double>(certain_bytes));
  note_peak(fit(certain_bytes, likely_bytes + slack_bytes) + likely_bytes);
}

bool BudgetKeeper::evict(std::int64_t bytes, bool may_evict_state) {
  const std::int64_t used_bytes = device_.used_bytes();
  while (evict_down_to(used_bytes, used_bytes - bytes, used_bytes - 1) >= used_bytes) {
    if (is_evicting_) return false;
    if (!held_.take_one()) return may_evict_state && terms_.evict_state(bytes, true);
  }
  has_evicted_ = true;
  return true;
}

void BudgetKeeper::note_late_bytes(std::int64_t bytes) {
  peak_bytes_ += bytes;
  unknown_bytes_ = std::max<std::int64_t>(unknown_bytes_ - bytes, 0);
}

void BudgetKeeper::begin_op(std::int64_t used_bytes) {
  op_floor_bytes_ = used_bytes;
  op_rise_bytes_ = 0;
  op_eviction_seconds_ = 0;
}

}  // namespace ebbtide::runtime

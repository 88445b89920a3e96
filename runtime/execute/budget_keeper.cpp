#include "runtime/execute/budget_keeper.h"

#include "runtime/support/scope_exit.h"
#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {

void BudgetKeeper::begin_step(std::int64_t first_tick, std::int64_t unknown_bytes) {
  first_tick_ = first_tick;
  unknown_bytes_ = unknown_bytes;
  is_planned_ = false;
  aim_bytes_ = device_.headroom().aim_bytes(budget_bytes_, 1);
  peak_bytes_ = device_.used_bytes();
}

bool BudgetKeeper::evict_down_to(std::int64_t wished_bytes, std::int64_t required_bytes) {
  if (std::exchange(is_evicting_, true)) return false;
  const Stopwatch evicting;
  const std::int64_t before_bytes = device_.used_bytes();
  const ScopeExit done([&] {
    is_evicting_ = false;
    op_floor_bytes_ -= before_bytes - device_.used_bytes();
    op_eviction_seconds_ += evicting.seconds();
  });
  look_();
  device_.recount();
  bool has_evicted = false;
  while (device_.used_bytes() > wished_bytes && policy_.evict_one()) has_evicted = true;
  while (device_.used_bytes() > required_bytes &&
         (shed_elsewhere_(device_.used_bytes() - required_bytes) ||
          policy_.evict_as_last_resort(first_tick_))) {
    has_evicted = true;
  }
  return has_evicted;
}

BudgetKeeper::Room BudgetKeeper::make_room(std::int64_t bytes) {
  const std::int64_t required_bytes = budget_bytes_ - bytes;
  const std::int64_t wished_bytes = aim_bytes_ - bytes - (is_planned_ ? 0 : unknown_bytes_);
  if (device_.used_bytes() <= wished_bytes) return {};
  const bool has_evicted = evict_down_to(wished_bytes, required_bytes);
  return {device_.used_bytes() <= required_bytes, has_evicted};
}

bool BudgetKeeper::shed(std::int64_t bytes) {
  const std::int64_t used_bytes = device_.used_bytes();
  evict_down_to(used_bytes - bytes, used_bytes - 1);
  return device_.used_bytes() < used_bytes;
}

void BudgetKeeper::note_allocation(std::int64_t bytes) {
  const std::int64_t level_bytes = device_.used_bytes() + bytes;
  note_peak(level_bytes);
  op_rise_bytes_ = std::max(op_rise_bytes_, level_bytes - op_floor_bytes_);
}

void BudgetKeeper::note_late_bytes(std::int64_t bytes) {
  peak_bytes_ += bytes;
  unknown_bytes_ = std::max<std::int64_t>(unknown_bytes_ - bytes, 0);
}

void BudgetKeeper::begin_op() {
  op_floor_bytes_ = device_.used_bytes();
  op_rise_bytes_ = 0;
  op_eviction_seconds_ = 0;
}

}  // namespace ebbtide::runtime

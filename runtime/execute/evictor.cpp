#include "runtime/execute/evictor.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <limits>

namespace ebbtide::runtime {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr std::size_t kMostRecipesCounted = 2048;
// Dropping what a queued replay needs starts another chain inside it; the cost is exponential.
constexpr int kMostNestedChains = 2;
constexpr double kSecondsPerAction = 5e-6;
constexpr std::int64_t kSmallestGainsPerBudget = 8192;
// A ranking serves until this share of its values could have come or gone.
constexpr std::int64_t kValuesPerChange = 12;

/// A replay runs beside what backward holds, so one this large may not fit where a fetch would.
bool is_bulky(const Recipe& recipe, std::int64_t budget_bytes) {
  constexpr std::int64_t kBulkyReplaysPerBudget = 4;
  std::int64_t bytes = recipe.running_bytes;
  for (const Value* input : recipe.inputs) bytes += input->is_weight ? 0 : input->bytes;
  return bytes > budget_bytes / kBulkyReplaysPerBudget;
}

}  // namespace

double Evictor::copy_seconds(const Value& value) const {
  return kSecondsPerAction +
         static_cast<double>(value.bytes) / residency_.transfer()->bytes_per_second();
}

/// What dropping the value adds to replays, its own and those of values that are missing already.
double Evictor::recompute_seconds(Value& value, double enough_seconds) {
  const std::uint64_t visit = residency_.new_visit();
  const auto add = [&](Recipe* recipe) {
    if (recipe != nullptr && std::exchange(recipe->visit, visit) != visit)
      pending_.push_back(recipe);
  };
  const auto add_missing_readers = [&](const Value& source) {
    for (Recipe* reader : source.readers) {
      // Backward has passed the readers beyond the cursor.
      if (reader->tick <= cursor_tick_ && reader->has_missing_output()) add(reader);
    }
  };
  double seconds = 0;
  std::size_t next = 0;
  const auto has_next = [&] {
    return next < std::min(pending_.size(), kMostRecipesCounted) && seconds < enough_seconds;
  };

  pending_.clear();
  for (add(value.recipe); has_next(); ++next) {
    seconds += pending_[next]->seconds + kSecondsPerAction;
    for (const Value* input : pending_[next]->inputs) {
      if (input->is_on_device()) continue;
      if (input->is_on_host()) {
        seconds += copy_seconds(*input);
      } else {
        add(input->recipe);
      }
    }
  }
  for (add_missing_readers(value); has_next(); ++next) {
    seconds += pending_[next]->seconds + kSecondsPerAction;
    for (const Value* output : pending_[next]->outputs) {
      if (output != nullptr && !output->has_own_copy()) add_missing_readers(*output);
    }
  }
  return seconds;
}

Evictor::Candidate Evictor::assess(Value& value, double enough_score) {
  std::int64_t next_need = value.tick <= cursor_tick_ ? value.tick : value.first_saved_tick;
  if (value.is_cached) {
    // Readers are in the order in which they ran.
    const auto passed = std::ranges::upper_bound(value.readers, cursor_tick_, {}, &Recipe::tick);
    if (passed == value.readers.begin() && !value.is_needed()) return {0, &value};
    if (passed != value.readers.begin()) next_need = (*std::prev(passed))->tick;
  }
  const double gain = static_cast<double>(value.bytes) *
                      static_cast<double>(1 + std::abs(cursor_tick_ - next_need));
  double offload_seconds = kNever;
  if (value.is_on_host()) {
    offload_seconds = value.is_arriving ? copy_seconds(value) : 0;
  } else if (residency_.can_offload(value)) {
    offload_seconds = 2 * copy_seconds(value);
  }
  double replay_seconds = kNever;
  // Dropping a loss, say, would free next to nothing, and bringing it back would need its logits.
  const bool is_worth_bulk =
      offload_seconds == kNever && value.bytes >= budget_bytes_ / kSmallestGainsPerBudget;
  if (value.recipe != nullptr && (value.wants == 0 || running_chains_ <= kMostNestedChains) &&
      (is_worth_bulk || !is_bulky(*value.recipe, budget_bytes_))) {
    replay_seconds = enough_score == 0
                         ? value.recipe->seconds + kSecondsPerAction
                         : recompute_seconds(value, std::min(offload_seconds, enough_score * gain));
  }
  const double score = gain > 0 ? std::min(offload_seconds, replay_seconds) / gain : kNever;
  return {score, &value, offload_seconds <= replay_seconds};
}

void Evictor::rank() {
  ranking_.clear();
  for (Value* value : residency_.evictable()) {
    if (const Candidate bound = assess(*value, 0); bound.score < kNever) ranking_.push_back(bound);
  }
  std::ranges::make_heap(ranking_, std::greater<>());
  ranked_at_tick_ = cursor_tick_;
  evictions_since_ranking_ = 0;
}

bool Evictor::evict_from_ranking(bool spares_wanted) {
  while (!ranking_.empty()) {
    std::ranges::pop_heap(ranking_, std::greater<>());
    Value& value = *ranking_.back().value;
    ranking_.pop_back();
    if (value.evictable_index < 0 || value.pins > 0 || (spares_wanted && value.wants > 0) ||
        value.buffer->is_shared()) {
      continue;
    }
    // Counting well past the runner-up bounds how often one value is scored.
    const double runner_up = ranking_.empty() ? kNever : ranking_.front().score;
    const Candidate now = assess(value, runner_up > 0 ? 2 * runner_up : kNever);
    if (now.score == kNever) continue;
    if (now.score > runner_up) {
      ranking_.push_back(now);
      std::ranges::push_heap(ranking_, std::greater<>());
      continue;
    }
    // A copy that fails turns offload off, so the next choice is another one.
    if (!now.is_offloaded || residency_.copy_out(value)) {
      value.may_leave_host = now.is_offloaded;
      residency_.drop(value);
    }
    ++evictions_since_ranking_;
    return true;
  }
  return false;
}

bool Evictor::evict_cheapest(bool spares_wanted) {
  const std::int64_t changes =
      std::max(evictions_since_ranking_, std::abs(cursor_tick_ - ranked_at_tick_) / 4);
  const bool is_fresh = spares_wanted && changes * kValuesPerChange < std::ssize(ranking_);
  if (is_fresh && evict_from_ranking(spares_wanted)) return true;
  rank();
  return evict_from_ranking(spares_wanted);
}

bool Evictor::evict_one() {
  return evict_cheapest(true);
}

/// Timings decide what is copied rather than replayed, but must not decide whether a step fits. So
/// the host gives up such values for one that has no other way to leave.
bool Evictor::make_room_on_host() {
  std::int64_t wanted_bytes = 0;
  for (const Value* value : residency_.evictable()) {
    if (value->recipe == nullptr && value->pins == 0 && residency_.may_offload(*value) &&
        !residency_.can_offload(*value)) {
      wanted_bytes = std::max(wanted_bytes, value->bytes);
    }
  }
  if (wanted_bytes == 0) return false;
  std::vector<Value*> replayable;
  for (const auto& value : residency_.values()) {
    if (value->may_leave_host && value->recipe != nullptr && !value->is_on_device() &&
        value->pins + value->wants == 0) {
      replayable.push_back(value.get());
    }
  }
  std::ranges::stable_sort(replayable, {}, [](const Value* value) {
    return value->recipe->seconds / static_cast<double>(value->bytes);
  });
  for (Value* value : replayable) {
    if (residency_.host_pool()->available_bytes() >= wanted_bytes) break;
    residency_.drop_from_host(*value);
  }
  return !replayable.empty();
}

bool Evictor::evict_as_last_resort(std::int64_t forfeit_before_tick) {
  if (evict_cheapest(false) || (make_room_on_host() && evict_cheapest(false))) return true;
  std::vector<Value*> roots;
  for (Value* value : residency_.evictable()) {
    if (value->is_read_root() && !value->is_needed()) roots.push_back(value);
  }
  std::ranges::stable_sort(roots, std::greater{}, &Value::bytes);
  const auto let_go = [&](Value& root) {
    root.is_held_by_plan = false;
    residency_.update_hold(root);
    return true;
  };
  for (Value* root : roots) {
    if (residency_.abandon(*root, std::numeric_limits<std::int64_t>::max())) return let_go(*root);
  }
  for (Value* root : roots) {
    if (root->tick >= forfeit_before_tick || running_chains_ + running_replays_ > 0) continue;
    residency_.forfeit(*root);
    return let_go(*root);
  }
  for (Value* value : residency_.evictable()) {
    if (!value->is_needed() && !value->is_read_root()) return let_go(*value);
  }
  return false;
}

}  // namespace ebbtide::runtime

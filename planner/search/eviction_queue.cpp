#include "planner/search/eviction_queue.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();
// A value at the front is evicted unless its score has risen by more than this factor. That bounds
// how often it is scored.
constexpr double kScoreTolerance = 1.1;

}  // namespace

bool EvictionQueue::Entry::operator>(const Entry& other) const {
  return std::tie(tier, score, value, version) >
         std::tie(other.tier, other.score, other.value, other.version);
}

EvictionQueue::EvictionQueue(const Outlook& outlook, const EvictionPolicy& policy,
                             const std::vector<Need>& kept_for, Inventory& inventory,
                             const WalkLog& log)
    : outlook_(outlook),
      problem_(outlook.problem),
      policy_(policy),
      kept_for_(kept_for),
      inventory_(inventory),
      log_(log),
      versions_(outlook.plain.size()),
      offered_at_seconds_(outlook.plain.size()) {
  std::ranges::sort(kept_for_, {}, &Need::value);
}

bool EvictionQueue::is_kept(ValueId id) const {
  const OpId now = inventory_.now;
  return std::ranges::any_of(
      std::ranges::equal_range(kept_for_, id, {}, &Need::value),
      [&](const Need& need) { return now <= need.op && need.op <= outlook_.due_at(id, now); });
}

double EvictionQueue::byte_stages(ValueId id) const {
  const OpId stages = 1 + std::max(outlook_.due_at(id, inventory_.now) - inventory_.now, 0);
  return static_cast<double>(problem_.graph.values[id].bytes) * stages;
}

void EvictionQueue::offer(ValueId id) {
  const Value& value = problem_.graph.values[id];
  if (value.bytes == 0) return;
  offered_at_seconds_[id] = clock_seconds_;
  // The first score is a cheap one that is not too high.
  double seconds = inventory_[id].can_rebuild ? inventory_.replay_seconds(value.producer) : 0;
  if (problem_.limits.host_bytes > 0) {
    seconds =
        std::min(seconds, policy_.hidden_copy_weight * problem_.device.copy_seconds(value.bytes));
  }
  queue_.push({inventory_[id].wants > 0 ? Tier::kWanted : Tier::kIdle, seconds / byte_stages(id),
               id, ++versions_[id]});
}

bool EvictionQueue::can_offload(ValueId id) const {
  const Value& value = problem_.graph.values[id];
  return value.placement != Placement::kDevice && value.bytes > 0 &&
         log_.host_bytes() + value.bytes <= problem_.limits.host_bytes;
}

/// The part of a copy to the host that the time since the value's last use cannot hide.
double EvictionQueue::stall_seconds(ValueId id) const {
  const double seconds = problem_.device.copy_seconds(problem_.graph.values[id].bytes);
  const double done_at = std::max(link_busy_seconds_, offered_at_seconds_[id]) + seconds;
  return std::max(done_at - clock_seconds_, 0.0);
}

void EvictionQueue::score(Entry& entry, bool drops_wanted) {
  const ValueId id = entry.value;
  const Value& value = problem_.graph.values[id];
  const Inventory::Item& item = inventory_[id];
  double offload_seconds = kImpossible;
  // What the program's op is about to overwrite cannot be copied out before that op.
  if (can_offload(id) && !log_.was_touched_by_program(id, inventory_.now)) {
    offload_seconds = 2 * (problem_.device.action_seconds + stall_seconds(id)) +
                      policy_.hidden_copy_weight * problem_.device.copy_seconds(value.bytes);
  }
  double drop_seconds = kImpossible;
  if (item.can_rebuild && !item.is_retained && !is_kept(id) && (item.wants == 0 || drops_wanted)) {
    drop_seconds = inventory_.replay_seconds(value.producer) +
                   policy_.neighbourhood_weight * inventory_.neighbourhood_seconds(id);
  }
  entry.to = offload_seconds < drop_seconds ? Inventory::Place::kHost : Inventory::Place::kNowhere;
  entry.score = std::min(offload_seconds, drop_seconds) / byte_stages(id);
  entry.tier = item.wants > 0 ? Tier::kWanted : Tier::kIdle;
  if (entry.score != kImpossible) return;
  entry.tier = !item.can_rebuild && inventory_.can_abandon(id) ? Tier::kAbandoned : Tier::kStuck;
  entry.score = 1 / byte_stages(id);
}

std::optional<EvictionQueue::Eviction> EvictionQueue::take_queued(bool drops_wanted) {
  while (!queue_.empty()) {
    throw_if_stopped(outlook_.stop);
    ++inventory_.work;
    const Entry queued = queue_.top();
    queue_.pop();
    const ValueId id = queued.value;
    const Inventory::Item& item = inventory_[id];
    if (queued.version != versions_[id] || item.place != Inventory::Place::kDevice || item.pins > 0)
      continue;
    Entry entry = queued;
    score(entry, drops_wanted);
    if (entry.tier == Tier::kStuck) {
      stuck_.push_back(entry);
    } else if (entry.tier > queued.tier ||
               (entry.tier == queued.tier && entry.score > kScoreTolerance * queued.score)) {
      queue_.push(entry);
    } else {
      return Eviction{id, entry.to};
    }
  }
  return std::nullopt;
}

std::optional<EvictionQueue::Eviction> EvictionQueue::take(bool drops_wanted) {
  std::optional<Eviction> eviction = take_queued(drops_wanted);
  if (!eviction) {
    for (const Entry& entry : std::exchange(stuck_, {})) {
      queue_.push({.value = entry.value, .version = entry.version});
    }
    eviction = take_queued(drops_wanted);
  }
  if (eviction && eviction->to == Inventory::Place::kHost) {
    clock_seconds_ += stall_seconds(eviction->value);
    link_busy_seconds_ +=
        problem_.device.copy_seconds(problem_.graph.values[eviction->value].bytes);
  }
  return eviction;
}

}  // namespace ebbtide::planner

#include "planner/search/inventory.h"

#include <algorithm>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

// A neighbourhood is counted exactly up to this size, and estimated by its component beyond it.
constexpr std::size_t kMostNeighboursCounted = 32;
// A value with more readers, such as a mask that all layers share, would join all components.
constexpr std::size_t kMostReadersInAComponent = 16;

}  // namespace

Inventory::Inventory(const Outlook& outlook)
    : outlook_(outlook),
      graph_(outlook.problem.graph),
      items_(graph_.values.size()),
      component_of_(graph_.values.size(), kNone),
      last_visit_(graph_.values.size()) {}

/// Visits the values that were made from this one, can be rebuilt, and may still be of use.
template <typename Visit>
void Inventory::for_each_output_of_readers(ValueId id, const Visit& visit) {
  for (const OpId reader : outlook_.readers[id]) {
    if (reader > now) break;
    ++work;
    for (const ValueId output : graph_.ops[reader].outputs) {
      if (items_[output].can_rebuild && outlook_.useful_until[output] >= now) visit(output);
    }
  }
}

void Inventory::add(ValueId id) {
  const Value& value = graph_.values[id];
  items_[id].can_rebuild =
      value.recomputable && outlook_.problem.limits.recompute &&
      std::ranges::all_of(graph_.ops[value.producer].inputs, [&](ValueId input) {
        return !is_missing(input) || items_[input].can_rebuild;
      });
  move(id, Place::kDevice);
}

void Inventory::move(ValueId id, Place place) {
  const Place from = std::exchange(items_[id].place, place);
  if (from == Place::kDevice) device_bytes_ -= graph_.values[id].bytes;
  if (place == Place::kDevice) device_bytes_ += graph_.values[id].bytes;
  if (place != Place::kNowhere) {
    leave_component(id);
  } else if (items_[id].can_rebuild) {
    join_neighbours(id);
  } else {
    lose(id);
  }
}

void Inventory::expire(ValueId id) {
  if (items_[id].place == Place::kDevice) device_bytes_ -= graph_.values[id].bytes;
  items_[id].place = Place::kNowhere;
  leave_component(id);
}

void Inventory::lose(ValueId id) {
  for (pending_ = {id}; !pending_.empty();) {
    throw_if_stopped(outlook_.stop);
    const ValueId lost = pending_.back();
    pending_.pop_back();
    leave_component(lost);
    for_each_output_of_readers(lost, [&](ValueId output) {
      items_[output].can_rebuild = false;
      if (is_missing(output)) pending_.push_back(output);
    });
  }
}

bool Inventory::can_abandon(ValueId id) {
  bool is_anything_needed = is_needed(id);
  ++visit_;
  pending_ = {id};
  for (std::size_t next = 0; next < pending_.size() && !is_anything_needed; ++next) {
    throw_if_stopped(outlook_.stop);
    for_each_output_of_readers(pending_[next], [&](ValueId output) {
      if (!is_missing(output) || std::exchange(last_visit_[output], visit_) == visit_) return;
      is_anything_needed = is_anything_needed || is_needed(output);
      pending_.push_back(output);
    });
  }
  return !is_anything_needed;
}

double Inventory::replay_seconds(OpId op) const {
  return graph_.ops[op].seconds + outlook_.problem.device.action_seconds;
}

/// The outputs of an op share the time of its replay.
double Inventory::share_seconds(ValueId id) const {
  const OpId op = graph_.values[id].producer;
  return replay_seconds(op) / static_cast<double>(graph_.ops[op].outputs.size());
}

double Inventory::neighbourhood_seconds(ValueId id) {
  return missing_seconds(id, true) + missing_seconds(id, false);
}

double Inventory::missing_seconds(ValueId id, bool looks_upstream) {
  double seconds = 0;
  ++visit_;
  pending_ = {id};
  const auto count = [&](ValueId neighbour) {
    if (!is_missing(neighbour) || std::exchange(last_visit_[neighbour], visit_) == visit_) return;
    seconds += share_seconds(neighbour);
    pending_.push_back(neighbour);
  };
  std::size_t next = 0;
  for (; next < pending_.size() && pending_.size() <= kMostNeighboursCounted; ++next) {
    ++work;
    if (looks_upstream) {
      std::ranges::for_each(graph_.ops[graph_.values[pending_[next]].producer].inputs, count);
    } else {
      for_each_output_of_readers(pending_[next], count);
    }
  }
  for (; next < pending_.size(); ++next) {
    const std::int32_t component = component_of_[pending_[next]];
    if (component != kNone) seconds = std::max(seconds, components_[root_of(component)].seconds);
  }
  return seconds;
}

std::int32_t Inventory::root_of(std::int32_t component) {
  while (components_[component].parent != component) {
    std::int32_t& parent = components_[component].parent;
    component = parent = components_[parent].parent;
  }
  return component;
}

void Inventory::join_neighbours(ValueId id) {
  if (outlook_.readers[id].size() > kMostReadersInAComponent) return;
  auto root = component_of_[id] = static_cast<std::int32_t>(components_.size());
  components_.push_back({root, share_seconds(id)});
  const auto join = [&](ValueId neighbour) {
    if (component_of_[neighbour] == kNone) return;
    std::int32_t other = root_of(component_of_[neighbour]);
    if (other == root) return;
    if (components_[other].seconds > components_[root].seconds) std::swap(other, root);
    components_[root].seconds += components_[other].seconds;
    components_[other].parent = root;
  };
  std::ranges::for_each(graph_.ops[graph_.values[id].producer].inputs, join);
  for_each_output_of_readers(id, join);
}

/// The component is not split. A replay mostly remakes all of it anyway.
void Inventory::leave_component(ValueId id) {
  const std::int32_t component = std::exchange(component_of_[id], kNone);
  if (component != kNone) components_[root_of(component)].seconds -= share_seconds(id);
}

}  // namespace ebbtide::planner

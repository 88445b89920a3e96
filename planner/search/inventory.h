#pragma once

#include <cstdint>
#include <vector>

#include "planner/search/outlook.h"

namespace ebbtide::planner {

/// Where each value is at one point of a walk, and what that means for recomputing the others.
class Inventory {
 public:
  enum class Place : std::uint8_t { kNowhere, kDevice, kHost };

  struct Item {
    Place place = Place::kNowhere;
    /// All that it is made from exists, or can be rebuilt in turn.
    bool can_rebuild = false;
    /// It may go to the host, but may not be dropped.
    bool is_retained = false;
    /// The program and each running op count one. A pinned value stays on the device.
    std::int32_t pins = 0;
    /// How many queued replays, or ops of this stage, will read it.
    std::int32_t wants = 0;
  };

  explicit Inventory(const Outlook& outlook);

  [[nodiscard]] Item& operator[](ValueId id) { return items_[id]; }
  [[nodiscard]] const Item& operator[](ValueId id) const { return items_[id]; }
  [[nodiscard]] bool is_missing(ValueId id) const { return items_[id].place == Place::kNowhere; }
  [[nodiscard]] bool is_needed(ValueId id) const {
    return items_[id].wants > 0 || outlook_.needed_until[id] >= now;
  }
  [[nodiscard]] std::int64_t device_bytes() const { return device_bytes_; }

  /// The program has just made or met the value.
  void add(ValueId id);
  /// A value that goes nowhere and cannot be rebuilt is lost, with all that rests on it alone.
  void move(ValueId id, Place place);
  /// Nothing can need the value any more.
  void expire(ValueId id);

  /// Whether dropping a value that cannot be rebuilt would lose nothing that is needed.
  [[nodiscard]] bool can_abandon(ValueId id);
  [[nodiscard]] double replay_seconds(OpId op) const;
  /// The time to replay the value's evicted neighbourhood: the missing values that it is made from
  /// or that are made from it, directly or through other missing values.
  [[nodiscard]] double neighbourhood_seconds(ValueId id);

  /// The op of the program that is about to run.
  OpId now = 0;
  /// Rises about as time is spent, but the same on every machine.
  std::int64_t work = 0;

 private:
  /// A node of a union-find forest over missing values. A value gets a new one at each drop.
  struct Component {
    std::int32_t parent;
    double seconds;
  };

  template <typename Visit>
  void for_each_output_of_readers(ValueId id, const Visit& visit);
  [[nodiscard]] double share_seconds(ValueId id) const;
  std::int32_t root_of(std::int32_t component);
  void join_neighbours(ValueId id);
  void leave_component(ValueId id);
  void lose(ValueId id);
  double missing_seconds(ValueId id, bool looks_upstream);

  const Outlook& outlook_;
  const Graph& graph_;
  std::vector<Item> items_;
  std::int64_t device_bytes_ = 0;
  std::vector<Component> components_;
  std::vector<std::int32_t> component_of_;
  // Scratch for searches of the graph.
  std::vector<ValueId> pending_;
  std::vector<std::int64_t> last_visit_;
  std::int64_t visit_ = 0;
};

}  // namespace ebbtide::planner

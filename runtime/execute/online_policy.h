#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "runtime/execute/write_guard.h"
#include "runtime/values/residency.h"

namespace ebbtide::runtime {

/// Decides on the spot what leaves the device, and brings back what is asked for. It runs steps
/// that have no plan, and is the safety net under those that have one.
class OnlinePolicy {
 public:
  /// Makes room for what the policy is about to allocate; throws if even the certain part does not
  /// fit.
  using Reserve = std::function<void(std::int64_t certain_bytes, std::int64_t likely_bytes)>;

  OnlinePolicy(Device& device, Residency& residency, WriteGuard& guard, Reserve reserve)
      : device_(device), residency_(residency), guard_(guard), reserve_(std::move(reserve)) {}

  /// Where forward or backward is, as a tick. The further a value's tick, the later it is needed.
  void set_cursor(std::int64_t tick) { cursor_tick_ = tick; }

  /// Evicts the value with the lowest cost / (bytes x distance). False if none can go.
  bool evict_one();
  /// Gives up options to free something: inputs of queued replays, then roots. Roots older than
  /// `forfeit_before_tick` go even if a saved value is lost with them.
  bool evict_as_last_resort(std::int64_t forfeit_before_tick);

  /// Puts the value on the device, ready to read. It must be needed (Value::is_needed).
  void materialize(Value& value);
  /// Runs one recipe, getting first whatever inputs are missing. Outputs that nothing wants go at
  /// once.
  void replay(Recipe& recipe, bool may_consume_input);
  void fetch(Value& value);

 private:
  bool evict_cheapest(bool spare_wanted);
  /// What dropping the value adds to replays, its own and others'; stops counting past `enough`.
  double recompute_seconds(Value& value, double enough_seconds);
  [[nodiscard]] double copy_seconds(const Value& value) const;
  std::vector<Recipe*> missing_recipes(Value& value);

  Device& device_;
  Residency& residency_;
  WriteGuard& guard_;
  Reserve reserve_;
  std::int64_t cursor_tick_ = 0;
  std::size_t sample_offset_ = 0;
  int nested_chains_ = 0;
  int running_replays_ = 0;
  std::vector<Recipe*> pending_;
};

/// Keeps a value on the device for a scope.
class Pin {
 public:
  Pin(Residency& residency, Value& value) : residency_(&residency), value_(&value) {
    ++value.pins;
    residency.update_hold(value);
  }
  Pin(Pin&& other) noexcept
      : residency_(other.residency_), value_(std::exchange(other.value_, nullptr)) {}
  Pin& operator=(Pin&&) = delete;
  ~Pin() {
    if (value_ == nullptr) return;
    --value_->pins;
    residency_->update_hold(*value_);
  }

 private:
  Residency* residency_;
  Value* value_;
};

}  // namespace ebbtide::runtime

#pragma once

#include <ebbtide/stats.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/transfer/host_pool.h"
#include "runtime/values/value.h"

namespace ebbtide::runtime {

/// Owns all values and recipes, knows where each value is, and moves it. It decides nothing and
/// makes no room; it only refuses what would lose a value that is needed.
class Residency {
 public:
  /// Without a back end, nothing is offloaded. `large_bytes` divides the two watch lists.
  Residency(Device& device, std::unique_ptr<TransferBackend> transfer,
            std::int64_t host_budget_bytes, std::int64_t large_bytes, Warn warn);
  ~Residency();

  /// A new value in a storage that the program holds.
  Value& adopt(std::unique_ptr<Buffer> buffer, bool is_weight);
  [[nodiscard]] Value* find(const void* identity) const;
  Recipe& add_recipe(Recipe recipe);
  /// The storage is about to get, or has got, new contents. Returns the value for those. The old
  /// value lives on in `old_contents`, or else off the device.
  Value& supersede(Value& value, std::unique_ptr<Buffer> old_contents);

  /// Call after changing what a value is wanted for: holds it or lets it go to suit.
  void update_hold(Value& value);
  void set_with_program(Value& value, bool is_with_program);
  /// Called whenever a value stops being with the program, other than by being superseded.
  void on_release(std::function<void(const Value&)> callback) { on_release_ = std::move(callback); }
  void set_id(Value& value, planner::ValueId id);
  /// Takes note that the program has resized the storage.
  void set_bytes(Value& value, std::int64_t bytes);

  /// Starts the copy; false if the value may not go or the host has no room.
  bool copy_out(Value& value);
  void fetch(Value& value);
  /// Waits for the value's copy, if any, and ends its stay on the host if it is on the device.
  void await(Value& value);
  /// Takes a value that only the runtime holds off the device; false if it would be lost.
  bool drop(Value& value);
  /// All inputs must be on the device. `scratch` is what the op may write into, if it writes.
  void replay(Recipe& recipe, std::unique_ptr<Buffer> scratch);
  /// The held buffer of a value that only the runtime holds, which leaves the device.
  std::unique_ptr<Buffer> take_buffer(Value& value);

  /// Gives up every recipe that rests on this root, so that it need not be kept. Refuses if a
  /// needed value would be lost, or if more than `most_stranded_bytes` of saved values would have
  /// to stay in memory for it.
  bool abandon(Value& root, std::int64_t most_stranded_bytes);
  /// Gives up the root whatever rests on it. Asking for one of those later is an error.
  void forfeit(Value& root);
  /// The value will not be recomputed. It must have a copy of its own or be of no use.
  void revoke_recipe(Value& value);

  /// Frees everything that no saved tensor rests on.
  void collect_garbage();

  [[nodiscard]] const std::vector<std::unique_ptr<Value>>& values() const { return values_; }
  /// With the program, weights aside.
  [[nodiscard]] const std::vector<Value*>& watched_large() const { return large_.values(); }
  [[nodiscard]] const std::vector<Value*>& watched_small() const { return small_.values(); }
  /// Held by the runtime alone.
  [[nodiscard]] const std::vector<Value*>& evictable() const { return evictable_.values(); }
  /// Of the values on the device that have an id.
  [[nodiscard]] std::int64_t graph_bytes() const { return graph_bytes_; }
  [[nodiscard]] bool can_offload(const Value& value) const;
  [[nodiscard]] HostPool* host_pool() { return host_pool_ ? &*host_pool_ : nullptr; }
  [[nodiscard]] TransferBackend* transfer() { return transfer_.get(); }
  /// A mark that no value or recipe carries yet.
  std::uint64_t new_visit() { return ++visit_; }
  /// Counts of replays, copies and kept bytes; the owner resets them.
  Stats& stats() { return stats_; }

 private:
  void place(Value& value, std::unique_ptr<Buffer> buffer, bool is_held);
  void update_lists(Value& value);
  void finish_copy(Value& value);
  void give_up_copy_out(Value& value, const std::exception& error);
  void release_host(Value& value);
  /// The values that lose their recipes if the root goes.
  std::vector<Value*> dependents(Value& root);

  Device& device_;
  Warn warn_;
  std::unique_ptr<TransferBackend> transfer_;
  std::optional<HostPool> host_pool_;
  bool has_copy_failed_ = false;
  std::vector<std::unique_ptr<Value>> values_;
  std::vector<std::unique_ptr<Recipe>> recipes_;
  std::unordered_map<const void*, Value*> by_identity_;
  std::int64_t large_bytes_;
  ValueList<&Value::watch_index> large_;
  ValueList<&Value::watch_index> small_;
  ValueList<&Value::evictable_index> evictable_;
  std::function<void(const Value&)> on_release_ = [](const Value&) {};
  std::int64_t graph_bytes_ = 0;
  std::uint64_t visit_ = 0;
  Stats stats_;
};

}  // namespace ebbtide::runtime

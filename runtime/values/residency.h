#pragma once

#include <ebbtide/stats.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/transfer/host_pool.h"
#include "runtime/values/value_sets.h"
#include "runtime/values/verifier.h"

namespace ebbtide::runtime {

/// Owns all values and recipes, knows where each value is, and moves it. It decides nothing and
/// makes no room; it only refuses what would lose a value that is needed. Values and recipes keep
/// their addresses until clear() or collect_garbage().
class Residency {
 public:
  /// Without a back end, nothing is offloaded. Values from `large_bytes` up count as large.
  Residency(Device& device, Verifier& verifier, std::unique_ptr<TransferBackend> transfer,
            std::int64_t host_budget_bytes, std::int64_t large_bytes, Warn warn);
  ~Residency();

  /// Makes a value for a storage that the program holds, and that has none yet.
  Value& adopt(BufferPtr buffer, bool is_weight);
  /// Returns null if no value is in that storage.
  [[nodiscard]] Value* find(const void* identity) { return by_identity_.find(identity); }
  /// Links a new recipe to its values. The caller fills in the rest. `rewritten` may be null.
  Recipe& add_recipe(const Values& inputs, Value* rewritten, const Values& outputs);
  /// The storage is about to get, or has got, new contents. Returns the value for those. The old
  /// value lives on in `old_contents`, or else off the device.
  Value& supersede(Value& value, BufferPtr old_contents);
  /// Counts one more, or one fewer, of autograd's references. The second returns whether that was
  /// the last.
  Save& add_save(Value& value);
  bool remove_save(Value& value);

  /// Holds the value or lets it go, to suit what it is wanted for. Call it after changing that.
  void update_hold(Value& value);
  void set_with_program(Value& value, bool is_with_program);
  /// For a value that the program has lost in some other way, such as a write that is no op.
  void note_release(const Value& value);
  /// Visits each value of the graph that the program has let go of since the last call.
  template <typename Visit>
  void take_released_ids(const Visit& visit) {
    for (const planner::ValueId id : released_ids_) visit(id);
    released_ids_.clear();
  }
  void set_id(Value& value, planner::ValueId id);
  /// See Value::is_paged.
  void set_paged(Value& value);
  /// Takes note that the program has resized the storage.
  void set_bytes(Value& value, std::int64_t bytes);

  /// Starts the copy to the host. Returns false if the value may not go or the host has no room.
  bool copy_out(Value& value);
  /// Allocates on the device, and starts the copy from the host.
  void fetch(Value& value);
  /// Waits for the value's copy, if any, and ends its stay on the host if it is on the device.
  void await(Value& value);
  /// Takes a value that only the runtime holds off the device. Returns false, having done nothing,
  /// if it would be lost.
  bool drop(Value& value) { return drop_into_buffer(value) != nullptr; }
  /// The same, but the memory is returned, not freed.
  BufferPtr drop_into_buffer(Value& value);
  /// Frees the host's copy of a value that may leave the host, and that still has its recipe.
  void drop_from_host(Value& value) { release_host(value); }
  /// All inputs must be on the device. `scratch` is what the op may write into, if it writes.
  void replay(Recipe& recipe, BufferPtr scratch);
  /// The same, for outputs that are on the device still. Returns whether all came out the same.
  bool repeats(Recipe& recipe, BufferPtr scratch);
  /// Returns the held buffer of a value that only the runtime holds. The value leaves the device.
  BufferPtr take_buffer(Value& value);

  /// The bytes of a value that is with the program have moved to `moved`, which is held.
  void vacate(Value& value, BufferPtr moved);
  /// Puts the bytes back in the program's storage. They must be on the device.
  void give_back(Value& value);
  /// The program has let go of its empty storage, or that no longer stands for the value.
  void forget_vacated(Value& value);
  /// Moves the bytes of a value that is on the device to this empty storage of the program's.
  void rehouse(Value& value, BufferPtr home);
  /// Whether the value is on the host in a block that the device can address.
  [[nodiscard]] bool is_addressable_on_host(const Value& value) const;

  /// Gives up every recipe that rests on this root, so that it need not be kept. Refuses if a
  /// needed value would be lost, or if more than `most_stranded_bytes` of saved values could then
  /// no longer be recomputed.
  bool abandon(Value& root, std::int64_t most_stranded_bytes);
  /// The same, whatever is lost. Asking for a lost value later is an error.
  void forfeit(Value& root);
  /// The value will not be recomputed. It must have a copy of its own or be of no use.
  void revoke_recipe(Value& value);

  /// Frees everything that no saved value rests on.
  void collect_garbage();
  /// The same in one pass, for when no value is saved.
  void clear();

  [[nodiscard]] const std::vector<Pooled<Value>>& values() const { return values_; }
  /// The values that are with the program, weights aside.
  [[nodiscard]] const std::vector<Value*>& large_with_program() const { return large_.values(); }
  [[nodiscard]] const std::vector<Value*>& small_with_program() const { return small_.values(); }
  /// The values that the runtime alone holds.
  [[nodiscard]] const std::vector<Value*>& evictable() const { return evictable_.values(); }
  /// The values whose bytes have been taken from under the program, oldest first.
  [[nodiscard]] const std::vector<Value*>& vacated() const { return vacated_; }
  /// The total size of the values on the device that have an id.
  [[nodiscard]] std::int64_t graph_bytes() const { return graph_bytes_; }
  [[nodiscard]] bool can_offload(const Value& value) const;
  /// The same, if the host had room.
  [[nodiscard]] bool may_offload(const Value& value) const;
  /// Both are null without offload.
  [[nodiscard]] HostPool* host_pool() { return host_pool_ ? &*host_pool_ : nullptr; }
  [[nodiscard]] TransferBackend* transfer() const { return transfer_.get(); }
  /// Returns a number that no value or recipe carries in `visit` yet, for one walk over them.
  std::uint64_t new_visit() { return ++visit_; }
  /// The counts of replays, copies and kept bytes since reset_stats().
  [[nodiscard]] const Stats& stats() const { return stats_; }
  void reset_stats() { stats_ = {}; }

 private:
  void place(Value& value, BufferPtr buffer, bool is_held);
  void update_lists(Value& value);
  void finish_copy(Value& value);
  void give_up_copy_out(Value& value, const std::exception& error);
  void release_host(Value& value);
  /// The values that lose their recipes if the root goes.
  std::vector<Value*> dependents(Value& root);

  Device& device_;
  Verifier& verifier_;
  Warn warn_;
  std::unique_ptr<TransferBackend> transfer_;
  std::optional<HostPool> host_pool_;
  bool has_copy_failed_ = false;
  Pool<Save> save_pool_;
  Pool<Value> value_pool_;
  Pool<Recipe> recipe_pool_;
  std::vector<Pooled<Value>> values_;
  std::vector<Pooled<Recipe>> recipes_;
  ValueIndex by_identity_;
  std::int64_t large_bytes_;
  ValueList<&Value::polled_index> large_;
  ValueList<&Value::polled_index> small_;
  ValueList<&Value::evictable_index> evictable_;
  std::vector<Value*> vacated_;
  std::vector<planner::ValueId> released_ids_;
  std::int64_t graph_bytes_ = 0;
  std::uint64_t visit_ = 0;
  Stats stats_;
};

/// Keeps a value on the device for a scope.
class Pin {
 public:
  Pin(Residency& residency, Value& value) : residency_(&residency), value_(&value) {
    ++value.pins;
    if (!value.is_held) residency.update_hold(value);
  }
  Pin(Pin&& other) noexcept
      : residency_(other.residency_), value_(std::exchange(other.value_, nullptr)) {}
  Pin& operator=(Pin&&) = delete;
  ~Pin() {
    if (value_ == nullptr) return;
    --value_->pins;
    if (!value_->is_needed()) residency_->update_hold(*value_);
  }

 private:
  Residency* residency_;
  Value* value_;
};

}  // namespace ebbtide::runtime

#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "planner/state_window.h"
#include "torch_ext/state/paged_storage.h"
#include "torch_ext/state/use_order.h"

namespace ebbtide::torch_ext {

using planner::StateKind;

/// Keeps state within a window of device memory: it fetches what ops use, ahead of time where it
/// can foresee them, and writes back what will not be used for longest. The device counts the whole
/// window as in use, so that plans for the activations need not know what is in it.
class StatePager {
  struct Entry;

 public:
  /// The operands of a running op. None of them leaves while this exists, even if it is added to
  /// the pager meanwhile. Leases nest, and cost next to nothing while the pager is empty.
  class Lease {
   public:
    Lease(StatePager& pager, c10::ArrayRef<at::Tensor> operands)
        : pager_(pager), operands_(operands), outer_(std::exchange(pager.lease_, this)) {
      if (!pager.entries_.empty()) pin_all();
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      pager_.lease_ = outer_;
      if (!pinned_.empty()) unpin_all();
    }

    [[nodiscard]] bool is_empty() const { return pinned_.empty(); }
    /// Puts the operands on the device, from the `first` on, with room for `more_bytes` beside
    /// them. It may throw OverBudget. One that cannot be fetched is used where it lies.
    void fetch(std::size_t first, std::int64_t more_bytes);
    /// Call both after fetch(). The first matters where the op is not on the step's stream.
    void order_streams();
    void before_write(const at::Tensor& operand);

   private:
    friend class StatePager;
    void pin_all();
    void unpin_all();

    StatePager& pager_;
    c10::ArrayRef<at::Tensor> operands_;
    Lease* outer_;
    c10::SmallVector<std::shared_ptr<Entry>, 2> pinned_;
  };

  /// What the pager needs of the runtime around it.
  struct Surroundings {
    ManagedDevice& device;
    runtime::TransferBackend& transfer;
    StateHomes& homes;
    runtime::Warn warn;
    /// It is set apart too, and stays free.
    std::int64_t margin_bytes;
    /// Evicts until this much more fits. Returns whether it does, or throws OverBudget.
    std::function<bool(std::int64_t bytes)> make_room;
    /// The memory that the device counts for state has changed.
    std::function<void()> note_resize;
  };

  /// Before this, only leases may be taken.
  void start(Surroundings surroundings);
  /// Forgets all, and leaves each storage where it is.
  void stop();

  /// `weight` is the identity of the weight whose gradient it is, if it is one. Adding a storage
  /// again only raises its kind. Returns whether the pager has it.
  bool add(const c10::Storage& storage, StateKind kind, const c10::VariableVersion& version,
           const void* weight = nullptr);
  [[nodiscard]] bool has(const void* identity) const { return entries_.contains(identity); }
  /// It stays on the device for good, or at its home if it is there.
  void remove(const void* identity);
  /// See PagedStorage::note_alias.
  void note_alias(const at::Tensor& alias);
  void drop_weak_reference(const at::Tensor& alias);
  /// For an export to NumPy, which must point at memory that lasts.
  void send_home(const void* identity);
  /// Fetches all that fits in this much more memory, weights first. Returns what is still away.
  std::int64_t fetch_all(std::int64_t room_bytes);

  [[nodiscard]] std::int64_t window_bytes() const { return window_bytes_; }
  /// What the device counts for state: the window, or more while an op's operands need more.
  [[nodiscard]] std::int64_t counted_bytes() const;
  /// A window that shrinks is kept to as far as the leases and the host allow.
  void set_window(std::int64_t bytes);
  void set_pipeline(const planner::StatePipeline& pipeline) { pipeline_ = pipeline; }
  [[nodiscard]] const planner::StatePipeline& pipeline() const { return pipeline_; }
  /// Brings what has been added back inside the window.
  void trim();

  /// Until a round has been seen, weights are expected in this order, and then in reverse.
  void expect_weights(c10::ArrayRef<const void*> identities);
  /// A round ends here if a trained weight has been written. It also calls forget_pointers().
  void begin_step();
  void end_round_at_next_step() { has_written_weight_ = true; }
  /// No pointer that has been taken is still in use.
  void forget_pointers();
  /// Ends all copies, and presumes that all that trains will be written by pointer.
  void expect_raw_writes();
  /// While this is set, no copy outlasts the op that started it, and what is fetched is dirty.
  void set_is_cautious(bool is_cautious) { is_cautious_ = is_cautious; }
  /// Ends all copies, and calls forget_pointers().
  void settle();

  /// Either way, since begin_step().
  [[nodiscard]] std::int64_t moved_bytes() const { return moved_bytes_; }
  [[nodiscard]] std::int64_t away_bytes() const;
  /// Some state cannot leave just now, because other code is using it.
  [[nodiscard]] bool is_held_up() const;
  /// Some state could not leave, since begin_step(), for want of host memory.
  [[nodiscard]] bool has_lacked_host_memory() const { return has_lacked_host_memory_; }

 private:
  struct Entry : PagedStorage {
    using PagedStorage::PagedStorage;

    StateKind kind = StateKind::kOptimizer;
    StateKey key = 0;
    std::int32_t pins = 0;
    /// When an op last used it, and when it was last found among the next few uses.
    std::int64_t used_tick = 0;
    std::int64_t wanted_tick = -1;
    /// Its pointer has been taken, and a kernel may yet be launched on it, so it stays put.
    std::int64_t raw_until_tick = 0;
    /// It is in `leaving_`.
    bool is_leaving = false;
    bool is_on_other_stream = false;
    /// What it adds to `device_bytes_`.
    std::int64_t counted_bytes = 0;
  };

  [[nodiscard]] Entry* find(const void* identity) const;
  void count(Entry& entry);
  void update_reservation();
  void erase(Entry& entry);
  void sweep();
  bool notice_raw_access(Entry& entry);
  [[nodiscard]] bool is_in_opaque_op() const;
  bool is_free_to_move(Entry& entry);
  template <typename Step>
  bool try_copy(Entry& entry, const Step& step);

  void fetch(c10::ArrayRef<Entry*> entries, std::int64_t more_bytes);
  bool start_fetch(Entry& entry);
  void finish_fetch(Entry& entry);
  Home find_home(const Entry& entry);
  bool start_leaving(Entry& entry);
  void stay(Entry& entry);
  bool evict(Entry& entry);
  Entry* pick_victim(bool is_urgent);
  bool evict_down_to(std::int64_t bytes, bool is_urgent);
  void look_ahead();

  /// Null until it starts.
  std::unique_ptr<Surroundings> around_;
  std::optional<OutsideUse::Observer> observer_;
  Lease* lease_ = nullptr;
  std::unordered_map<const void*, std::shared_ptr<Entry>> entries_;
  std::unordered_map<StateKey, Entry*> by_key_;
  std::vector<Entry*> on_device_;
  /// Clean, or being written back, and next to be evicted. The oldest copy comes first.
  std::deque<Entry*> leaving_;
  UseOrder order_;
  planner::StatePipeline pipeline_;
  StateKey last_key_ = 0;
  std::int64_t tick_ = 0;
  std::int64_t window_bytes_ = 0;
  std::int64_t device_bytes_ = 0;
  /// For operands that are about to be fetched.
  std::int64_t claimed_bytes_ = 0;
  std::int64_t last_counted_bytes_ = 0;
  std::int64_t moved_bytes_ = 0;
  bool has_round_ = false;
  bool has_written_weight_ = false;
  bool is_cautious_ = false;
  bool has_lacked_host_memory_ = false;
  bool has_warned_of_copy_ = false;
};

}  // namespace ebbtide::torch_ext

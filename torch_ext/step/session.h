#pragma once

#include <c10/core/GradMode.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine.h"
#include "torch_ext/replay/recorded_op.h"
#include "torch_ext/step/budget_message.h"
#include "torch_ext/step/deferrals.h"
#include "torch_ext/step/held_tensors.h"
#include "torch_ext/step/holdings.h"
#include "torch_ext/step/rerun_meter.h"
#include "torch_ext/step/save_groups.h"
#include "torch_ext/step/settings.h"
#include "torch_ext/step/state_finder.h"
#include "torch_ext/step/state_offload.h"
#include "torch_ext/step/step_export.h"
#include "torch_ext/step/step_phase.h"
#include "torch_ext/step/update_meter.h"
#include "torch_ext/step/wrapped_models.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {

/// One runtime on one device. It decides when steps begin and end, and introduces tensors to the
/// engine. Between steps it stays active while saved tensors are left, since writes to what they
/// rest on must still be seen. Unless it says otherwise, a function needs a Lock.
class Session : public std::enable_shared_from_this<Session> {
 public:
  /// The lock is recursive. Saves that were released meanwhile take effect as the outermost one
  /// ends.
  class Lock {
   public:
    explicit Lock(Session& session);
    Lock(Session& session, std::try_to_lock_t /*tag*/);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

    [[nodiscard]] bool is_outermost() const {
      return session_ != nullptr && session_->lock_depth_ == 1;
    }
    /// The session that this thread locked last, and still holds.
    static Session* innermost();

   private:
    void enter(Session& session);

    Session* session_ = nullptr;
    Session* outer_ = nullptr;
  };

  /// See runtime::BudgetTerms for `evict_elsewhere`.
  static std::shared_ptr<Session> make(const Settings& settings, c10::Device device,
                                       std::function<bool(std::int64_t)> evict_elsewhere);

  /// Opens a step, or joins the open one.
  void enter_scope(const StepTensors& tensors, bool is_explicit);
  void add_weights(c10::ArrayRef<at::Tensor> weights);
  void leave_scope(bool has_failed);
  /// Ends the step now, unless a scope is open.
  void close();
  /// The same, for a step that only a graph that was retained or never used keeps open.
  void close_if_backward_has_run() {
    if (has_run_backward(phase_) && ends_at_next_call(phase_)) close();
  }
  /// Its model's parts are no longer waited for. It needs no lock.
  void forget_parts() { entered_by_parts_.set(false); }
  /// The step has shown that it is training, even if it began at an op on a weight.
  void confirm_training() { origin_.is_tentative = false; }
  /// The step counts as complete even if its backward has asked for no saved tensor.
  void count_as_complete() { advance(StepEvent::kBackwardWithGraph); }
  /// Ends the step if its graph has been used or dropped. Takes the lock itself, if it needs it.
  void settle();

  /// An optimizer steps between these two. The first throws BudgetError if its state is known not
  /// to fit, and the second if it went over. `is_made_of_ops` rules out writes by pointer.
  void begin_update(bool is_made_of_ops);
  void end_update();
  /// See UpdateMeter::is_left_by. If it is, call abort_update().
  bool is_update_left_by(int range_step) { return update_.is_left_by(range_step); }
  void abort_update();
  /// Throws BudgetError if the host has no room for these weights; see StateOffload.
  void begin_loading(c10::ArrayRef<at::Tensor> weights);
  /// Its runtime has gone, so it stops moving state as soon as it can. It needs no lock.
  void abandon();

  // These need no lock.

  [[nodiscard]] bool is_in_step() const { return phase_ != StepPhase::kClosed; }
  /// Whether an op on a weight now stands for the next call into the model.
  [[nodiscard]] bool ends_at_next_part_call() const {
    return entered_by_parts_.is_set() && ends_at_next_call(phase_);
  }
  [[nodiscard]] bool has_saves() const { return save_count_ > 0; }
  [[nodiscard]] bool counts_allocations() const {
    return is_in_step() || update_.is_running() || is_in_free_op_;
  }
  /// Whether the thread must go on showing it ops.
  [[nodiscard]] bool wants_ops() const {
    return is_in_step() || has_saves() || deferrals_.count > 0 || state_finder_.is_watching() ||
           state_.wants_ops();
  }
  /// Whether find_state wants to see ops, as it does where the language does not report optimizers.
  [[nodiscard]] bool looks_for_state() const {
    return state_finder_.is_watching() || (!are_optimizers_reported_ && has_run_backward(phase_));
  }
  [[nodiscard]] bool is_active() const { return wants_ops() || update_.is_running(); }
  /// Whether it was made before a fork, and this is the child. Then nothing else may be called.
  [[nodiscard]] bool is_inherited() const;
  [[nodiscard]] ManagedDevice& device() const { return *device_; }
  /// Any thread may call it at any time, and it never blocks. `save` is null for a tensor that the
  /// engine does not have, and `group` for a save that is not autograd's.
  void release(runtime::Save* save, std::shared_ptr<SaveGroup> group);

  /// Whether the thread's next op may be split, and its results may leave. An optimizer's may not.
  [[nodiscard]] bool may_split_ops() const {
    const bool follows_backward = phase_ == StepPhase::kBackward && !is_in_backward();
    return may_split_ops_ && !update_.is_running() &&
           (!follows_backward || c10::GradMode::is_enabled());
  }
  /// Whether the thread's next op may be replayed, although it runs with gradients off.
  [[nodiscard]] bool may_replay_without_gradients() const;
  [[nodiscard]] bool may_vacate() const { return may_vacate_; }
  [[nodiscard]] bool verifies() const { return verifies_; }
  [[nodiscard]] std::int64_t budget_bytes() const { return limits_.device_bytes; }
  [[nodiscard]] bool is_updating() const { return update_.is_running(); }
  /// Whether the thread's next op is no part of a forward or a backward.
  [[nodiscard]] bool is_outside_graph() const {
    return !is_in_backward() &&
           (!is_in_step() || (ends_at_next_call(phase_) && !c10::GradMode::is_enabled()));
  }
  /// The members of these two say which of them need no lock.
  [[nodiscard]] StateOffload& state() { return state_; }
  [[nodiscard]] Deferrals& deferrals() { return deferrals_; }
  /// Returns true once for each outermost backward that may leave storages absent. The caller must
  /// then see to it that hand_over_held_values is called as that backward ends.
  bool claim_end_of_backward() {
    return (may_vacate_ || deferrals_.count > 0) && !is_end_claimed_.exchange(true);
  }

  // These need the lock again.

  [[nodiscard]] runtime::Engine& engine() { return engine_; }
  [[nodiscard]] bool is_sharded() const { return origin_.is_sharded; }
  [[nodiscard]] Holdings& holdings() { return holdings_; }
  [[nodiscard]] HeldTensors& held_tensors() { return held_tensors_; }
  [[nodiscard]] RerunMeter& reruns() { return reruns_; }
  /// Whether the last call into the model has saved nothing that keeps the step open.
  [[nodiscard]] bool is_newest_group_empty() const { return groups_.is_newest_empty(); }
  /// Values are taken to belong to the module of the weight that was read last.
  void note_weight_read(const void* identity) {
    last_weight_ = reinterpret_cast<std::uintptr_t>(identity);
  }
  [[nodiscard]] std::uintptr_t last_weight() const { return last_weight_; }
  /// The value in this managed tensor's storage. One that is new to the step is charged.
  runtime::Value& value_of(const at::Tensor& tensor) {
    runtime::Value* known = engine_.find(identity_of(tensor));
    return known != nullptr ? *known : adopt_foreign(tensor);
  }
  /// Makes a new value in that storage, with no charge.
  runtime::Value& adopt(const at::Tensor& tensor, bool is_weight);
  runtime::Pooled<RecordedOp> record(const OpSite& site, bool writes_input) {
    return recorded_ops_.make(*device_, state_.pager(), site, writes_input);
  }
  /// The value has just been made. If the step may come to need it, the value may leave
  /// the device while the program holds it.
  void allow_move(runtime::Value& value, bool requires_grad);
  /// Fills the storage of a value that has left in that way.
  void bring_back(runtime::Value& value);
  /// The same for all, and for good: in host memory if possible, and otherwise on the device.
  void hand_over_held_values();
  /// A storage in the host's memory, for make_parked_storage's uses; null if there is no room.
  c10::Storage allocate_parked(std::int64_t bytes);
  /// Runs `work`, and throws BudgetError, naming `describe()`, if it cannot keep the budget.
  template <typename Describe, typename Work>
  decltype(auto) within_budget(std::int64_t likely_bytes, const Describe& describe,
                               const Work& work) {
    try {
      return work();
    } catch (const runtime::OverBudget& cause) {
      fail(cause, describe());
    } catch (const c10::OutOfMemoryError& error) {
      fail_if_budget_is_the_device(error, likely_bytes, describe());
      throw;
    }
  }
  /// For an op outside any step, whose allocations count meanwhile. Returns the setting before.
  bool set_is_in_free_op(bool is_on) { return is_in_free_op_.exchange(is_on); }
  /// For an op whose caller may have pointers to weights. Returns the setting before.
  bool set_serves_kernel(bool is_on) { return std::exchange(serves_kernel_, is_on); }
  /// Charges a tensor that an op of a watched step reads.
  void note_read(const at::Tensor& tensor);
  /// A new save joins the newest group, which is returned.
  std::shared_ptr<SaveGroup> join_group();
  /// Backward is about to unpack one of the group's saves.
  void before_unpack(SaveGroup& group);
  /// Throws c10::Error if a replay has given other bits: now if that is known, and otherwise as the
  /// running backward ends.
  void after_unpack(const runtime::Value& value);
  /// Ends the step as a failure and throws c10::Error, if a replay has given other bits.
  void check_replays(bool may_wait);
  /// For an error in backward, whose traceback may keep the graphs alive while the step is run
  /// again. They then neither keep this step open nor fill the next one's budget.
  void give_up_graphs();
  void find_state(c10::ArrayRef<at::Tensor> arguments, c10::ArrayRef<at::Tensor> written);
  Stats stats();
  /// Both throw c10::Error if no step has run through backward.
  [[nodiscard]] runtime::RecordedStep last_recorded_step() const;
  planner::Step last_step(const ModuleNames& names);

  enum class Failure : std::uint8_t { kOther, kSeparableOp, kDeviceFull };
  /// Ends the step as a failure and throws BudgetError.
  [[noreturn]] void fail(const runtime::OverBudget& cause, std::string activity,
                         Failure kind = Failure::kOther);
  /// The default budget is all that the device has, so there running out is the same failure.
  /// Under any other budget this returns.
  void fail_if_budget_is_the_device(const c10::OutOfMemoryError& error, std::int64_t likely_bytes,
                                    std::string activity);

 private:
  /// How the open step, or the last one, began.
  struct Origin {
    bool is_in_backward = false;
    bool is_sharded = false;
    /// A compiled graph or a custom Function has had too little room for what it makes.
    bool has_crowded_node = false;
    /// Evaluation, say, has gone over the budget while a retained graph kept the step open.
    bool has_exceeded_after_backward = false;
    bool is_part_call = false;
    /// So far that may be no more than a figure for a log, so nothing is refused.
    bool is_tentative = false;
    std::int64_t optimizer_bytes = 0;
    /// Of the weights, their gradients and state, and the inputs.
    std::int64_t known_bytes = 0;
    /// The identities of the calls' inputs.
    std::vector<const void*> inputs;
    StepOutline outline;
    std::function<NamedWeights()> name_weights;
  };

  Session(const Settings& settings, c10::Device device,
          std::function<bool(std::int64_t)> evict_elsewhere);

  std::unique_ptr<runtime::TransferBackend> keep_pointer(
      std::unique_ptr<runtime::TransferBackend> transfer);
  runtime::BudgetTerms budget_terms(std::function<bool(std::int64_t)> evict_elsewhere);
  void advance(StepEvent event) {
    phase_.store(next_phase(phase_, event), std::memory_order_release);
  }
  void begin_step(const StepTensors& tensors);
  void end_step();
  void count_other_models();
  void advise_on_checkpointing(bool is_complete);
  /// Whether the thread's next op is of a pass with no graph, between the calls of an open step.
  [[nodiscard]] bool is_in_pass_without_graph() const;
  /// Returns whether it has a gradient.
  bool add_weight(const at::Tensor& weight);
  runtime::Value& adopt_foreign(const at::Tensor& tensor);
  void apply_release(runtime::Save* save, SaveGroup* group);
  [[nodiscard]] bool is_inside_one_node() const;
  runtime::BufferPtr move_out(runtime::Value& value);
  c10::Storage park(runtime::HostBlock block);
  void apply_queued_releases();
  bool evict_state(std::int64_t bytes, bool is_certain);
  Shortfall shortfall(std::int64_t used_bytes, std::int64_t wanted_bytes, std::string activity);

  std::unique_ptr<ManagedDevice> device_;
  planner::Limits limits_;
  runtime::Pool<RecordedOp> recorded_ops_;
  /// The engine owns it. Null if offload is off.
  runtime::TransferBackend* transfer_ = nullptr;
  runtime::Engine engine_;
  Holdings holdings_;
  StateOffload state_;
  StateFinder state_finder_;
  HeldTensors held_tensors_;
  Deferrals deferrals_;
  bool may_split_ops_;
  bool offload_state_;
  bool verifies_;
  int fork_count_;
  bool has_named_budget_;
  bool are_optimizers_reported_ = host_language().reports_optimizers;

  std::recursive_mutex mutex_;
  int lock_depth_ = 0;
  /// Saves that were released while the session was locked.
  std::mutex releases_mutex_;
  std::vector<std::pair<runtime::Save*, std::shared_ptr<SaveGroup>>> queued_releases_;
  std::atomic<bool> has_queued_releases_ = false;

  std::atomic<StepPhase> phase_ = StepPhase::kClosed;
  Origin origin_;
  SaveGroups groups_;
  UpdateMeter update_;
  RerunMeter reruns_;
  Tally entered_by_parts_{WrappedModels::entered_by_parts_count};
  /// An op on a weight may be no part of training, so its step counts only from its backward on.
  std::optional<Stats> stats_before_part_call_;
  std::uintptr_t last_weight_ = 0;
  std::atomic<int> open_scopes_ = 0;
  /// The engine's count, for threads that do not hold the lock.
  std::atomic<std::int64_t> save_count_ = 0;
  /// Some storage of the program's may have been emptied, or may yet be.
  std::atomic<bool> may_vacate_ = false;
  std::atomic<bool> is_end_claimed_ = false;
  std::atomic<bool> is_in_free_op_ = false;
  std::atomic<bool> is_abandoned_ = false;
  bool serves_kernel_ = false;
  /// The backward at whose end replays will be checked.
  std::optional<int> checking_backward_id_;
  bool has_counted_other_models_ = false;
  bool has_warned_of_overshoot_ = false;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/engine.h"
#include "torch_ext/step/holdings.h"
#include "torch_ext/step/state_finder.h"
#include "torch_ext/step/step_export.h"

namespace ebbtide::torch_ext {

/// The saves of one call into the model, and of the loss after it.
struct SaveGroup {
  std::int64_t live_count = 0;
  /// Backward has consumed it, or its step is over, so it keeps no step open.
  bool is_spent = false;
};

/// One runtime on one device: when its steps begin and end. Between steps it may be dormant, which
/// means that saved tensors are left and writes must still be seen. Unless it says otherwise, a
/// function needs a Lock.
class Session {
 public:
  /// Recursive. Saves that were released meanwhile take effect as the outermost one ends.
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

  static std::shared_ptr<Session> make(const Settings& settings, c10::Device device,
                                       std::function<bool(std::int64_t)> shed_elsewhere);

  void enter_scope(const StepTensors& tensors, bool is_explicit);
  void add_weights(c10::ArrayRef<at::Tensor> weights);
  void leave_scope(bool has_failed);
  /// Ends the step now, unless a scope is open.
  void close();
  /// Whether or not its backward has asked for a saved tensor.
  void count_as_complete() { has_run_backward_ = true; }
  /// Ends the step if its graph has been used or dropped. Takes the lock itself, if it needs it.
  void settle();

  /// An optimizer steps between these two. The second throws BudgetError if it went over.
  void begin_update();
  void end_update();

  // These need no lock.
  [[nodiscard]] bool is_in_step() const { return is_in_step_; }
  [[nodiscard]] bool has_saves() const { return has_saves_; }
  [[nodiscard]] bool counts_allocations() const { return is_in_step_ || is_updating_; }
  /// The thread must go on showing it ops.
  [[nodiscard]] bool wants_ops() const { return is_in_step_ || has_saves_ || finds_state_; }
  [[nodiscard]] bool is_watching() const { return wants_ops() || is_updating_; }
  /// It was made before a fork, and this is the child. Nothing else may be called.
  [[nodiscard]] bool is_inherited() const;
  [[nodiscard]] ManagedDevice& device() const { return *device_; }
  /// From any thread, at any time; never blocks. `save` is null for what the user's hooks took.
  void release(runtime::Save* save, std::shared_ptr<SaveGroup> group);

  [[nodiscard]] runtime::Engine& engine() { return engine_; }
  [[nodiscard]] bool is_sharded() const { return is_sharded_; }
  [[nodiscard]] Holdings& holdings() { return holdings_; }
  /// The value in this managed tensor's storage. One that is new to the step is charged.
  runtime::Value& value_of(const at::Tensor& tensor);
  /// A new value in that storage, with no charge.
  runtime::Value& adopt(const at::Tensor& tensor, bool is_weight);
  /// Charges a tensor that an unrecorded op reads.
  void note_read(const at::Tensor& tensor);
  std::shared_ptr<SaveGroup> join_group();
  /// Backward is about to unpack one of the group's saves.
  void before_unpack(SaveGroup& group);
  void find_state(c10::ArrayRef<at::Tensor> arguments, c10::ArrayRef<at::Tensor> written);
  Stats stats();
  /// Both throw c10::Error if no step has run through backward.
  [[nodiscard]] const runtime::KnownStep& last_known_step() const;
  planner::Step last_step(const ModuleNames& names);

  /// Ends the step as a failure and throws BudgetError.
  [[noreturn]] void fail(const runtime::OverBudget& cause, std::string activity);

 private:
  Session(const Settings& settings, c10::Device device,
          std::function<bool(std::int64_t)> shed_elsewhere);

  runtime::EngineOptions engine_options(const Settings& settings,
                                        std::function<bool(std::int64_t)> shed_elsewhere);
  void begin_step(const StepTensors& tensors);
  void end_step();
  void spend(SaveGroup& group);
  void spend_all_groups();
  void apply_releases();

  std::unique_ptr<ManagedDevice> device_;
  planner::Limits limits_;
  runtime::Engine engine_;
  Holdings holdings_;
  StateFinder state_finder_;
  int fork_count_;

  std::recursive_mutex mutex_;
  int lock_depth_ = 0;
  std::mutex releases_mutex_;
  std::vector<std::pair<runtime::Save*, std::shared_ptr<SaveGroup>>> releases_;
  std::atomic<bool> has_releases_ = false;

  std::vector<std::shared_ptr<SaveGroup>> groups_;
  std::atomic<int> open_scopes_ = 0;
  /// Groups with live saves that are not spent.
  std::atomic<int> open_groups_ = 0;
  std::atomic<bool> is_in_step_ = false;
  std::atomic<bool> is_updating_ = false;
  std::atomic<bool> has_saves_ = false;
  std::atomic<bool> finds_state_ = false;
  /// The next call into the model starts a new step.
  bool is_step_stale_ = false;
  bool is_sharded_ = false;
  bool has_begun_in_backward_ = false;
  bool has_run_backward_ = false;
  bool has_failed_ = false;
  bool has_warned_of_overshoot_ = false;
  std::int64_t opening_optimizer_bytes_ = 0;
  std::int64_t peak_before_update_bytes_ = 0;
  /// Of the last update, if that set its step's peak; and the same as of the step before.
  std::int64_t update_peak_bytes_ = 0;
  std::int64_t expected_update_peak_bytes_ = 0;
};

}  // namespace ebbtide::torch_ext

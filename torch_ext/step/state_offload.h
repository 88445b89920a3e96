#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "runtime/engine.h"
#include "torch_ext/state/state_pager.h"
#include "torch_ext/step/holdings.h"

namespace ebbtide::torch_ext {

/// The top of the ladder. It decides when weights, gradients and optimizer state begin to move,
/// which tensors those are, and how much of the budget they get. Unless it says otherwise, a
/// function needs the session's lock.
class StateOffload {
 public:
  /// Without a back end, nothing ever moves.
  StateOffload(ManagedDevice& device, runtime::Engine& engine, Holdings& holdings,
               runtime::TransferBackend* transfer, const planner::Limits& limits);

  /// See StateHomes::set_owner.
  void set_owner(std::weak_ptr<void> owner);

  // These two need no lock.

  [[nodiscard]] bool is_on() const { return mode_ == Mode::kOn; }
  /// It is on, or memory may run short outside a step's graph, where only it would notice.
  [[nodiscard]] bool wants_ops() const { return mode_ >= Mode::kStandby; }

  [[nodiscard]] StatePager& pager() { return pager_; }
  /// Whether moving state has ever been an option.
  [[nodiscard]] bool is_allowed() const { return mode_ != Mode::kForbidden; }
  /// Whether these weights might not fit with their gradients and an optimizer's usual state.
  [[nodiscard]] bool may_be_needed_for(c10::ArrayRef<at::Tensor> weights) const;
  /// It is on the device, and large enough.
  [[nodiscard]] bool is_worth_moving(const at::Tensor& tensor) const;
  /// With what is foreseen of the gradients and the optimizer.
  [[nodiscard]] planner::StateSizes sizes() const;
  /// The host budget with which moving state would work, if that is what it lacks; otherwise 0.
  [[nodiscard]] std::int64_t needed_host_bytes() const;
  [[nodiscard]] bool was_host_refused() const { return homes_ && homes_->was_refused(); }

  /// These weights are about to be copied to the device.
  void begin_loading(c10::ArrayRef<at::Tensor> weights);
  /// They have been.
  void end_loading(c10::ArrayRef<at::Tensor> weights);
  /// An optimizer of these weights is about to copy this much state to the device, between steps.
  void expect_optimizer_state(c10::ArrayRef<at::Tensor> weights, std::int64_t bytes);
  /// Comes after Holdings::begin_step, and before the engine's. Returns false if the state is
  /// known not to fit the device and the host together.
  bool begin_step(const StepTensors& tensors, bool is_in_update);
  /// `sees_updates` tells that the language will call begin_update.
  void end_step(bool is_complete, bool sees_updates);
  /// Returns false as begin_step does.
  bool begin_update(bool is_made_of_ops);
  void end_update();
  /// Nothing moves from now on. With `restores`, all that fits comes back to the device.
  void retire(bool restores);

  /// See runtime::BudgetTerms::evict_state. If it is `lasting`, later steps leave that room too.
  bool evict(std::int64_t bytes, bool is_certain, bool is_lasting);
  /// Starts, if this much more would not fit otherwise.
  void start_if_short_of(std::int64_t bytes);

  /// For a weight that the step has turned out to use.
  void add_weight(const at::Tensor& weight);
  /// Backward is giving this weight its gradient.
  void note_accumulation(const at::Tensor& weight);
  /// Takes over the gradients that backward has finished, and what room has come free.
  void before_op();
  /// For a result or a target of an op that is no part of a graph. It is state if an update has
  /// made it, or if it has a weight's size.
  void note_tensor(const at::Tensor& tensor, bool is_in_update);
  /// For an update inside backward, whose ops are taken for a part of that.
  void add_optimizer_state(const c10::Storage& storage);
  /// Gives the bytes of an op's result to an absent tensor like it, which so becomes state.
  void move_result(const at::Tensor& made, const at::Tensor& absent);
  /// The step's thread has gone over the budget outside a step.
  void warn_of_overshoot();

 private:
  enum class Mode : std::uint8_t { kForbidden, kOff, kStandby, kOn };

  [[nodiscard]] bool is_worth_moving(const c10::Storage& storage) const;
  [[nodiscard]] bool is_own_gradient(const at::Tensor& gradient) const;
  [[nodiscard]] std::int64_t candidate_bytes() const;
  /// What state and activations share.
  [[nodiscard]] std::int64_t own_bytes() const;
  void measure_other_memory();
  [[nodiscard]] bool has_host_room() const;
  [[nodiscard]] bool may_update_not_fit() const;
  void stand_by();
  void note_weight_sizes(c10::ArrayRef<at::Tensor> weights);
  bool start();
  bool passes_trial();
  bool make_room_to_fetch(std::int64_t bytes);
  void add_holdings();
  void add_gradient_of(const at::Tensor& weight);
  void add_made(const c10::Storage& storage, StateKind kind, const c10::VariableVersion& version,
                const void* weight);
  void set_standing_window(std::int64_t bytes);

  ManagedDevice& device_;
  runtime::Engine& engine_;
  Holdings& holdings_;
  runtime::TransferBackend* transfer_;
  planner::Limits limits_;
  /// Null without a back end.
  std::unique_ptr<StateHomes> homes_;
  StatePager pager_;
  std::atomic<Mode> mode_;

  /// What the window goes back to whenever there is room.
  std::int64_t standing_window_bytes_ = 0;
  /// What it was as the open step began.
  std::int64_t opening_window_bytes_ = 0;
  std::int64_t foreseen_optimizer_bytes_ = 0;
  std::int64_t loading_bytes_ = 0;
  /// What else was on the device before state began to move: other models, libraries' workspaces.
  std::int64_t other_bytes_ = 0;
  std::unordered_set<std::int64_t> weight_element_counts_;
  /// What note_tensor has taken for state while nothing moved.
  std::unordered_map<const void*, WeakStorage> candidates_;
  std::vector<WeakTensor> accumulated_;
  bool is_starting_ = false;
  bool has_tried_ = false;
  bool has_passed_trial_ = false;
  bool has_lacked_host_memory_ = false;
  bool has_warned_of_overshoot_ = false;
};

}  // namespace ebbtide::torch_ext

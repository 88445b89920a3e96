// What both front ends are built on.
#pragma once

#include <ebbtide/stats.h>

#include <memory>
#include <mutex>

#include "torch_ext/step/holdings.h"
#include "torch_ext/step/settings.h"
#include "torch_ext/step/step_export.h"
#include "torch_ext/step/wrapped_models.h"

namespace ebbtide::torch_ext {

class Session;

/// A runtime's settings, and its session on the device that it was last used on.
class RuntimeCore {
 public:
  explicit RuntimeCore(Settings settings);
  RuntimeCore(const RuntimeCore&) = delete;
  RuntimeCore& operator=(const RuntimeCore&) = delete;
  ~RuntimeCore();

  /// Hooks into torch, for the rest of the process. Later calls do nothing.
  static void install_capture();

  Stats stats();
  /// The last step that was recorded. Throws c10::Error if there is none.
  planner::Step last_step(const NamedWeights& weights);
  [[nodiscard]] bool is_tracing() const { return static_cast<bool>(settings_.make_traced_device); }
  [[nodiscard]] bool is_disabled() const { return settings_.is_disabled; }
  /// Throws c10::Error if no budget can be kept on the device that holds these.
  void check_device(c10::ArrayRef<at::Tensor> weights) const;
  /// Its model has been wrapped, so a step also opens where only that model's parts are called.
  void expect_parts();
  /// The model is called with gradients off. That ends a step whose backward has run.
  void note_call_without_graph();
  /// Ends the open step, if there is one, whether or not its graph has been used.
  void close();
  /// The same, and its state moves no more. With `restores`, that comes back to the device as far
  /// as it fits; otherwise another runtime can take it over where it lies.
  void retire(bool restores);

  /// Between these two, the thread copies a model's weights to the device. Those that do not fit
  /// go on to the host. The first takes the weights as they were, and the second as they are.
  void begin_loading(c10::Device device, c10::ArrayRef<at::Tensor> weights);
  void end_loading(c10::ArrayRef<at::Tensor> weights);
  /// An optimizer of these weights is about to load this much state. What does not fit their device
  /// goes on to the host.
  void expect_optimizer_state(c10::ArrayRef<at::Tensor> weights, std::int64_t bytes);
  /// Whether some step has used one of these.
  bool has_weight_among(c10::ArrayRef<at::Tensor> weights);
  /// The runtime refers to these tensors no more, though it may to their storages.
  void drop_weak_references(c10::ArrayRef<at::Tensor> tensors);
  /// Whether StepTensors::foreseen_optimizer_bytes could matter to a step with these weights.
  bool may_move_state_of(c10::ArrayRef<at::Tensor> weights);

  /// Counts what an optimizer allocates until end_update(), if any of its parameters is a weight
  /// of this runtime's steps. Returns whether one is.
  /// `is_made_of_ops` promises that nothing reads or writes by pointer until then.
  bool begin_update(c10::ArrayRef<at::Tensor> parameters, bool is_made_of_ops);
  /// Throws BudgetError if the update went over the budget.
  void end_update(const OptimizerState& state);

  /// Makes a new session if the last one was on another device.
  std::shared_ptr<Session> session_on(c10::Device device);

 private:
  std::shared_ptr<Session> settled_session();

  Settings settings_;
  std::mutex mutex_;
  std::shared_ptr<Session> session_;
  std::int64_t earlier_plans_made_ = 0;
  Tally wrapped_;
};

}  // namespace ebbtide::torch_ext

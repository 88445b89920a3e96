// What both front ends are built on.
#pragma once

#include <ebbtide/stats.h>

#include <memory>
#include <mutex>
#include <optional>

#include "torch_ext/step/holdings.h"
#include "torch_ext/step/settings.h"
#include "torch_ext/step/step_export.h"

namespace ebbtide::torch_ext {

class Session;
class ThreadState;

/// A runtime's settings, and its session on the device that it was last used on.
class RuntimeCore {
 public:
  explicit RuntimeCore(Settings settings) : settings_(std::move(settings)) {}

  Stats stats();
  /// Of the last step that was recorded. Throws c10::Error if there is none.
  planner::Step last_step(const NamedWeights& weights);
  [[nodiscard]] bool is_tracing() const { return settings_.traced_kind.has_value(); }
  [[nodiscard]] bool is_disabled() const { return settings_.is_disabled; }
  /// Ends the open step, if there is one, whether or not its graph has been used.
  void close();

  /// Counts what an optimizer allocates until end_update(), if any of its parameters is a weight
  /// of this runtime's steps. Returns whether one is.
  bool begin_update(c10::ArrayRef<at::Tensor> parameters);
  /// Throws BudgetError if the update went over the budget.
  void end_update(const OptimizerState& state);

  std::shared_ptr<Session> session_on(c10::Device device);

 private:
  std::shared_ptr<Session> settled_session();

  Settings settings_;
  std::mutex mutex_;
  std::shared_ptr<Session> session_;
  std::int64_t earlier_plans_made_ = 0;
};

/// A call into a wrapped model, or the body of Runtime::step(). Nothing happens until its first
/// op. Inside another scope it only adds its weights to that one: the outer budget rules.
class Scope {
 public:
  Scope(std::shared_ptr<RuntimeCore> core, StepTensors tensors, bool is_explicit);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// It is being left by an exception.
  void fail() { has_failed_ = true; }

  [[nodiscard]] bool is_pending() const { return !session_; }
  /// Opens the step, if these arguments of an op are enough to tell which device it is on.
  void open_for(c10::ArrayRef<at::Tensor> tensors);

 private:
  [[nodiscard]] std::optional<c10::Device> choose_device(c10::ArrayRef<at::Tensor> tensors) const;

  std::shared_ptr<RuntimeCore> core_;
  StepTensors tensors_;
  bool is_explicit_;
  ThreadState* thread_;
  int fork_count_;
  std::shared_ptr<Session> session_;
  bool has_failed_ = false;
};

}  // namespace ebbtide::torch_ext

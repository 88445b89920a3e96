// What both front ends are built on.
#pragma once

#include <ebbtide/stats.h>

#include <memory>
#include <mutex>

#include "torch_ext/step/holdings.h"
#include "torch_ext/step/settings.h"
#include "torch_ext/step/step_export.h"

namespace ebbtide::torch_ext {

class Session;

/// A runtime's settings, and its session on the device that it was last used on.
class RuntimeCore {
 public:
  explicit RuntimeCore(Settings settings) : settings_(std::move(settings)) {}

  Stats stats();
  /// The last step that was recorded. Throws c10::Error if there is none.
  planner::Step last_step(const NamedWeights& weights);
  [[nodiscard]] bool is_tracing() const { return static_cast<bool>(settings_.make_traced_device); }
  [[nodiscard]] bool is_disabled() const { return settings_.is_disabled; }
  /// Throws c10::Error if no budget can be kept on the device that holds these.
  void check_device(c10::ArrayRef<at::Tensor> weights) const;
  /// Ends the open step, if there is one, whether or not its graph has been used.
  void close();

  /// Counts what an optimizer allocates until end_update(), if any of its parameters is a weight
  /// of this runtime's steps. Returns whether one is.
  bool begin_update(c10::ArrayRef<at::Tensor> parameters);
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
};

}  // namespace ebbtide::torch_ext

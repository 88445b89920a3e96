#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>

namespace ebbtide::torch_ext {

/// Lets a thread's ops on the meta device stand in for those of another device.
class StandIn {
 public:
  /// Null on a thread that has none.
  static StandIn* current() { return current_; }

  /// Runs the op as the other device would, if that is not how the meta device does. Returns
  /// whether it did.
  virtual bool run_in_its_place(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;
  /// The module that forward is in, as a runtime::OpDetail::owner.
  [[nodiscard]] virtual std::uintptr_t module() const = 0;

 protected:
  virtual ~StandIn() = default;
  static void set_current(StandIn* stand_in) { current_ = stand_in; }

 private:
  static inline thread_local StandIn* current_ = nullptr;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/values/value.h"
#include "torch_ext/device/absent_storage.h"
#include "torch_ext/device/managed_device.h"
#include "torch_ext/support/other_threads.h"

namespace ebbtide::torch_ext {

/// The absence of a storage whose value the engine has taken from under the program.
struct Vacancy final : Absence {
  Vacancy(std::shared_ptr<Session> owner, runtime::Value& taken)
      : Absence(std::move(owner)), value(taken) {}

  runtime::Value& value;
};

/// Empties storages that the program holds, but never under a reader that the capture does not
/// see: an op on another thread, or code that has taken the pointer.
class HeldTensors {
 public:
  explicit HeldTensors(ManagedDevice& device) : device_(device) {}

  /// For a storage that the program has not been given yet. Returns whether it can be moved later.
  /// `is_autograds` tells that its tensor needs gradients, or is one.
  bool watch(const c10::Storage& storage, bool is_autograds);
  /// For a value that has just been made, whose recipe holds only while its pointer is untaken.
  void watch_for_kernels(runtime::Value& value);
  /// Code that is not torch's own has had the value, so it counts as if its pointer were taken.
  static void note_exposure(runtime::Value& value);
  /// A tensor that needs gradients is detached before it is exported, and the export holds the
  /// alias.
  void note_detached(const at::Tensor& alias);
  void drop_weak_reference(const at::Tensor& alias);
  /// See runtime::MoveOut.
  runtime::BufferPtr move_out(runtime::Value& value, std::shared_ptr<Session> session);
  /// None of the step's storages is moved from now on.
  void end_step();

 private:
  [[nodiscard]] bool has_exported_alias(const c10::Storage& storage) const;

  ManagedDevice& device_;
  std::optional<OtherThreads> threads_;
  std::vector<WeakStorage> watched_;
  std::vector<WeakTensor> detached_;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <vector>

#include "torch_ext/step/holdings.h"

namespace ebbtide::torch_ext {

/// Finds optimizer state in LibTorch, whose optimizers cannot be asked, by watching what runs with
/// gradients off after backward. A weight's state is whatever has its size and was updated in place
/// just before it, or is used to update it.
class StateFinder {
 public:
  explicit StateFinder(Holdings& holdings) : holdings_(holdings) {}

  void start() { is_watching_ = true; }
  /// Call it for each op outside backward. Watching ends when gradients come back on after an
  /// update.
  void observe(c10::ArrayRef<at::Tensor> arguments, c10::ArrayRef<at::Tensor> written);
  void stop();
  /// Any thread may ask this, with no lock.
  [[nodiscard]] bool is_watching() const { return is_watching_; }

 private:
  Holdings& holdings_;
  std::vector<WeakStorage> recently_written_;
  std::atomic<bool> is_watching_ = false;
  bool has_seen_update_ = false;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch_ext/device/storage_buffer.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {

/// The state that one optimizer held at some moment. It keeps nothing alive.
struct OptimizerState {
  /// Takes pairs of a parameter and one tensor of its state.
  explicit OptimizerState(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs) {
    for (const auto& [weight, state] : pairs) {
      if (is_plain(weight) && is_plain(state) && state.device() == weight.device()) {
        by_weight.emplace(identity_of(weight), state.storage().getWeakStorageImpl());
      }
    }
  }

  /// Some of it has been replaced since.
  [[nodiscard]] bool is_stale() const {
    return std::ranges::any_of(by_weight, [](const auto& entry) { return entry.second.expired(); });
  }

  std::unordered_multimap<const void*, WeakStorage> by_weight;
};

}  // namespace ebbtide::torch_ext

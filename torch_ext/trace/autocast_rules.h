#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>
#include <utility>

namespace ebbtide::torch_ext {

/// CUDA's autocast for meta tensors, which torch never casts. It is switched by this thread's
/// autocast state for the CPU, since that exists in every build.
class AutocastRules {
 public:
  /// Returns whether it has run the op.
  bool run_if_cast(const c10::OperatorHandle& op, torch::jit::Stack& stack);

 private:
  at::Tensor cast(const at::Tensor& tensor, c10::ScalarType type);
  void cast_all(c10::IValue& argument, c10::ScalarType type);

  /// Each weight with its cast, which lasts through forward as in autocast's own cache.
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> cast_weights_;
};

}  // namespace ebbtide::torch_ext

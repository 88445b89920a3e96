// Gets at saved tensors through autograd's default engine. Unlike the stack of saved-tensor hooks,
// that works without Python, takes no interpreter lock, and is shared with nobody.
#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>
#include <optional>
#include <utility>

namespace ebbtide::torch_ext {

using Hooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

/// On threads for which `is_wanted` says so, `make_hooks` decides each saved tensor's hooks, given
/// those that the user has set, if any. Call it once.
void intercept_saved_tensors(bool (*is_wanted)(), Hooks (*make_hooks)(Hooks users));

/// Behaves as the hooks that it is given.
class ForwardingHooks : public torch::autograd::SavedVariableHooks {
 public:
  explicit ForwardingHooks(Hooks inner) : inner_(std::move(inner)) {}

  void call_pack_hook(const at::Tensor& tensor) override { inner_->call_pack_hook(tensor); }
  at::Tensor call_unpack_hook() override { return inner_->call_unpack_hook(); }

  [[nodiscard]] std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>>
  retrieve_unpack_hook_data() const override {
    return inner_->retrieve_unpack_hook_data();
  }

  // NOLINTNEXTLINE(modernize-use-override): only newer releases have it.
  [[nodiscard]] std::optional<c10::SafePyObject> retrieve_unpack_hook() const {
    return [](const auto& hooks) -> std::optional<c10::SafePyObject> {
      if constexpr (requires { hooks.retrieve_unpack_hook(); }) return hooks.retrieve_unpack_hook();
      return std::nullopt;
    }(*inner_);
  }

 protected:
  std::shared_ptr<torch::autograd::SavedVariableHooks> inner_;
};

}  // namespace ebbtide::torch_ext

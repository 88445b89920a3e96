#include "torch_ext/capture/retried_saves.h"

#include <utility>

#include "runtime/support/scope_exit.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

thread_local RetriedSaves* retried_saves = nullptr;

}  // namespace

class RetriedSaves::OnceHooks final : public ForwardingHooks {
 public:
  using ForwardingHooks::ForwardingHooks;

  void call_pack_hook(const at::Tensor& tensor) override {
    // What the user's hook itself saves is not the op's.
    RetriedSaves& saves = *std::exchange(retried_saves, nullptr);
    const runtime::ScopeExit restore([&] { retried_saves = &saves; });
    if (saves.taken_count_ == saves.packed_.size()) {
      inner_->call_pack_hook(tensor);
      saves.packed_.push_back(inner_);
    }
    inner_ = saves.packed_[saves.taken_count_++];
  }
};

RetriedSaves::RetriedSaves() : outer_(std::exchange(retried_saves, this)) {}

RetriedSaves::~RetriedSaves() {
  retried_saves = outer_;
}

bool RetriedSaves::concern_next_save() {
  return retried_saves != nullptr && has_saved_tensor_hooks();
}

Hooks RetriedSaves::packing_once(Hooks users) {
  return retried_saves == nullptr ? std::move(users)
                                  : std::make_unique<OnceHooks>(std::move(users));
}

}  // namespace ebbtide::torch_ext

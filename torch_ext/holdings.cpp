#include "torch_ext/holdings.h"

#include "torch_ext/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

std::int64_t bytes_of(const WeakStorage& weak) {
  const auto storage = weak.lock();
  return storage ? static_cast<std::int64_t>(storage->nbytes()) : 0;
}

}  // namespace

bool Holdings::manages(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.device() == device_.torch_device() && is_plain(tensor) &&
         tensor.storage().nbytes() > 0;
}

void Holdings::begin_step(const StepTensors& tensors) {
  std::erase_if(state_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(weights_, [](auto& entry) {
    return !entry.second.is_used || entry.second.storage.expired();
  });
  offered_state_.clear();
  for (const auto& [weight, state] : tensors.optimizer_state) {
    if (manages(weight) && manages(state)) {
      offered_state_.emplace(identity_of(weight), state.storage().getWeakStorageImpl());
    }
  }
  for (auto& [identity, weight] : weights_) {
    weight.is_used = false;
    if (auto storage = weight.storage.lock()) device_.charge(c10::Storage(std::move(storage)));
    charge_state_of(identity);
  }
  for (const auto& entry : state_) {
    if (auto storage = entry.second.lock()) device_.charge(c10::Storage(std::move(storage)));
  }
  for (const at::Tensor& weight : tensors.weights) add_weight(weight);
}

std::int64_t Holdings::charge_state_of(const void* weight) {
  std::int64_t bytes = 0;
  const auto [first, last] = offered_state_.equal_range(weight);
  for (auto offer = first; offer != last; ++offer) {
    if (auto storage = offer->second.lock()) {
      add_state(offer->second);
      bytes += device_.charge(c10::Storage(std::move(storage)));
    }
  }
  offered_state_.erase(first, last);
  return bytes;
}

std::int64_t Holdings::add_weight(const at::Tensor& weight) {
  if (!manages(weight)) return 0;
  weights_.insert_or_assign(identity_of(weight), Weight{weight.storage().getWeakStorageImpl(),
                                                        weight.requires_grad(), true});
  std::int64_t bytes = device_.charge(weight.storage()) + charge_state_of(identity_of(weight));
  if (weight.is_leaf() && manages(weight.grad())) bytes += device_.charge(weight.grad().storage());
  return bytes;
}

Holdings::Totals Holdings::totals() const {
  Totals totals;
  for (const auto& entry : weights_) {
    totals.weight_bytes += bytes_of(entry.second.storage);
    if (entry.second.is_trained) totals.gradient_bytes += bytes_of(entry.second.storage);
  }
  for (const auto& entry : state_) totals.optimizer_bytes += bytes_of(entry.second);
  return totals;
}

}  // namespace ebbtide::torch_ext

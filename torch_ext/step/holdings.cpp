#include "torch_ext/step/holdings.h"

#include <map>
#include <ranges>

#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

std::int64_t bytes_of(const WeakStorage& weak) {
  const auto storage = weak.lock();
  return storage ? static_cast<std::int64_t>(storage->nbytes()) : 0;
}

}  // namespace

Holdings::Opening Holdings::begin_step(const StepTensors& tensors) {
  std::erase_if(state_, [](const auto& entry) { return entry.second.expired(); });
  Opening opening;
  std::erase_if(weights_, [&](const auto& entry) {
    if (entry.second.storage.expired()) opening.gone_bytes += entry.second.found_bytes;
    return !entry.second.is_used || entry.second.storage.expired();
  });
  for (auto& entry : weights_) entry.second.is_used = false;
  offered_states_ = tensors.optimizer_states;
  for (const auto& entry : state_) {
    if (auto storage = entry.second.lock()) device_.charge(c10::Storage(std::move(storage)));
  }
  for (const at::Tensor& weight : tensors.weights) {
    opening.gradient_bytes += add_weight(weight).gradient_bytes;
  }
  for (auto& [identity, weight] : weights_) {
    weight.found_bytes = 0;
    if (weight.is_used) continue;
    if (auto storage = weight.storage.lock()) device_.charge(c10::Storage(std::move(storage)));
    charge_state_of(identity);
  }
  return opening;
}

std::int64_t Holdings::charge_state_of(const void* weight) {
  std::int64_t bytes = 0;
  for (const auto& offered : offered_states_) {
    const auto [first, last] = offered->by_weight.equal_range(weight);
    for (auto offer = first; offer != last; ++offer) {
      if (auto storage = offer->second.lock()) {
        if (storage->device() != device_.torch_device()) continue;
        if (!state_.try_emplace(storage.get(), offer->second).second) continue;
        bytes += device_.charge(c10::Storage(std::move(storage)));
      }
    }
  }
  return bytes;
}

Holdings::Charge Holdings::add_weight(const at::Tensor& weight) {
  if (!manages(weight)) return {};
  auto found = weights_.find(identity_of(weight));
  if (found == weights_.end()) {
    const Weight added{weight.storage().getWeakStorageImpl(), WeakTensor(weight.getIntrusivePtr()),
                       weight_count_++};
    found = weights_.emplace(identity_of(weight), added).first;
  }
  Weight& known = found->second;
  if (known.tensor.expired()) known.tensor = WeakTensor(weight.getIntrusivePtr());
  known.is_trained = weight.requires_grad();
  Charge charge{device_.charge(weight.storage())};
  if (!std::exchange(known.is_used, true)) charge.bytes += charge_state_of(identity_of(weight));
  known.found_bytes += charge.remembered_bytes = charge.bytes;
  if (weight.is_leaf() && manages(weight.grad())) {
    charge.bytes += device_.charge(weight.grad().storage());
    charge.gradient_bytes = static_cast<std::int64_t>(weight.grad().storage().nbytes());
  }
  return charge;
}

void Holdings::drop_weak_reference(const at::Tensor& weight) {
  for (auto& entry : weights_) {
    if (entry.second.tensor._unsafe_get_target() == weight.unsafeGetTensorImpl()) {
      entry.second.tensor.reset();
    }
  }
}

std::vector<at::Tensor> Holdings::weights() const {
  std::map<std::int64_t, at::Tensor> by_number;
  for (const auto& [identity, weight] : weights_) {
    auto alive = weight.tensor.lock();
    if (!alive) continue;
    const at::Tensor tensor(std::move(alive));
    if (manages(tensor) && identity_of(tensor) == identity)
      by_number.emplace(weight.number, tensor);
  }
  const auto tensors = std::views::values(by_number);
  return {tensors.begin(), tensors.end()};
}

std::vector<c10::Storage> Holdings::optimizer_state() const {
  std::vector<c10::Storage> storages;
  for (const auto& entry : state_) {
    if (auto storage = entry.second.lock()) storages.emplace_back(std::move(storage));
  }
  return storages;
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

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "planner/state_window.h"
#include "torch_ext/device/absent_storage.h"
#include "torch_ext/device/managed_device.h"
#include "torch_ext/step/optimizer_state.h"

namespace ebbtide::torch_ext {

/// Weights with their names, as named_parameters() gives them.
using NamedWeights = std::vector<std::pair<std::string, at::Tensor>>;

/// What the front end knows a step to use, before the step runs.
struct StepTensors {
  /// Parameters and buffers.
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> inputs;
  /// The states of other models may be among them.
  std::vector<std::shared_ptr<OptimizerState>> optimizer_states;
  /// Weights may be freed and gathered again in mid-step, as FSDP does.
  bool is_sharded = false;
  /// For error messages. It may be empty, and must keep no model alive.
  std::function<NamedWeights()> name_weights;
  /// What the weights' optimizers will hold after their next update; 0 if that is not known.
  std::int64_t foreseen_optimizer_bytes = 0;
  /// What the language can repeat this call by, on shapes alone; 0 if it cannot.
  std::int64_t call_number = 0;
  /// It is an op on a weight, and no call of the model's forward.
  bool is_part_call = false;
};

/// The memory that outlasts steps: weights, their gradients and their optimizer state.
/// It is charged to the budget, and remembered from step to step. It keeps nothing alive.
class Holdings {
 public:
  /// The gradients count with what they will take once backward has made them all.
  using Totals = planner::StateSizes;

  /// What a step finds as it opens.
  struct Opening {
    /// Of what the last step found and has gone since, such as an input that needs gradients. This
    /// step will probably find its like.
    std::int64_t gone_bytes = 0;
    /// Of the gradients that the given weights have already.
    std::int64_t gradient_bytes = 0;
  };

  /// What a call added to the account.
  struct Charge {
    std::int64_t bytes = 0;
    /// Gradients are new each step, so they cannot be remembered.
    std::int64_t remembered_bytes = 0;
    /// The size of the weight's gradient, charged now or before.
    std::int64_t gradient_bytes = 0;
  };

  explicit Holdings(ManagedDevice& device) : device_(device) {}

  /// Charges what earlier steps found and is still alive. Call after ManagedDevice::begin_step.
  Opening begin_step(const StepTensors& tensors);
  /// Charges a weight with its gradient and state.
  Charge add_weight(const at::Tensor& weight);
  void add_state(const WeakStorage& state) {
    state_.try_emplace(state._unsafe_get_target(), state);
  }

  [[nodiscard]] bool is_weight(const void* identity) const { return weights_.contains(identity); }
  [[nodiscard]] bool has(const at::Tensor& weight) const {
    return manages(weight) && is_weight(identity_of(weight));
  }
  [[nodiscard]] bool is_trained(const void* identity) const {
    const auto found = weights_.find(identity);
    return found != weights_.end() && found->second.is_trained;
  }
  /// It forgets the tensor until it is added again, but not its storage.
  void drop_weak_reference(const at::Tensor& weight);
  [[nodiscard]] Totals totals() const;
  /// In the order in which they were first added.
  [[nodiscard]] std::vector<at::Tensor> weights() const;
  [[nodiscard]] std::vector<c10::Storage> optimizer_state() const;
  /// Whether the tensor's storage can be a value: it is plain, and has bytes on the device.
  [[nodiscard]] bool manages(const at::Tensor& tensor) const {
    return tensor.defined() && is_plain(tensor) && tensor.device() == device_.torch_device() &&
           tensor.storage().nbytes() > 0 && takes_device_memory(tensor.storage());
  }

 private:
  struct Weight {
    WeakStorage storage;
    WeakTensor tensor;
    std::int64_t number = 0;
    bool is_trained = false;
    bool is_used = false;
    /// What was charged for it in the middle of the step.
    std::int64_t found_bytes = 0;
  };

  std::int64_t charge_state_of(const void* weight);

  ManagedDevice& device_;
  std::unordered_map<const void*, Weight> weights_;
  std::int64_t weight_count_ = 0;
  std::unordered_map<const void*, WeakStorage> state_;
  /// Charged weight by weight, if and when the step turns out to use them.
  std::vector<std::shared_ptr<OptimizerState>> offered_states_;
};

}  // namespace ebbtide::torch_ext

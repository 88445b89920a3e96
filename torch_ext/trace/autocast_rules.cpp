#include "torch_ext/trace/autocast_rules.h"

#include <ATen/autocast_mode.h>

#include <cstdint>
#include <span>
#include <string>

#include "torch_ext/ops/op_traits.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

enum class Policy : std::uint8_t { kLower, kFloat32, kFloat32Result, kWidest };

/// By name and overload, from the lists that torch itself registers CUDA's autocast with.
const std::unordered_map<std::string, Policy>& policies() {
  static const auto all = [] {
    std::unordered_map<std::string, Policy> table;
    Policy policy = Policy::kLower;
#define EBBTIDE_ADD(name, ...) table.emplace("aten::" #name "." #__VA_ARGS__, policy);
    AT_FORALL_LOWER_PRECISION_FP(EBBTIDE_ADD)
    policy = Policy::kFloat32;
    AT_FORALL_FP32(EBBTIDE_ADD)
    policy = Policy::kFloat32Result;
    AT_FORALL_FP32_SET_OPT_DTYPE(EBBTIDE_ADD)
    policy = Policy::kWidest;
    AT_FORALL_PROMOTE(EBBTIDE_ADD)
#undef EBBTIDE_ADD
    return table;
  }();
  return all;
}

bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_meta() && tensor.is_floating_point() &&
         tensor.scalar_type() != c10::kDouble;
}

}  // namespace

at::Tensor AutocastRules::cast(const at::Tensor& tensor, c10::ScalarType type) {
  if (!is_eligible(tensor) || tensor.scalar_type() == type) return tensor;
  if (type == c10::kFloat || !tensor.requires_grad() || !tensor.is_leaf() || tensor.is_view() ||
      !at::autocast::is_autocast_cache_enabled()) {
    return tensor.to(type);
  }
  const auto known = cast_weights_.find(tensor.unsafeGetTensorImpl());
  if (known != cast_weights_.end() && known->second.second.scalar_type() == type) {
    return known->second.second;
  }
  // The cast is an op too, and in backward that empties the map.
  at::Tensor as_cast = tensor.to(type);
  cast_weights_[tensor.unsafeGetTensorImpl()] = {tensor, as_cast};
  return as_cast;
}

void AutocastRules::cast_all(c10::IValue& argument, c10::ScalarType type) {
  if (argument.isTensor()) argument = cast(argument.toTensor(), type);
  if (!argument.isTensorList()) return;
  std::vector<at::Tensor> tensors = argument.toTensorVector();
  for (at::Tensor& tensor : tensors) tensor = cast(tensor, type);
  argument = std::move(tensors);
}

bool AutocastRules::run_if_cast(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (is_in_backward()) cast_weights_.clear();
  if (!at::autocast::is_autocast_enabled(c10::kCPU)) return false;
  const auto found =
      policies().find(op.operator_name().name + "." + op.operator_name().overload_name);
  if (found == policies().end()) return false;
  const auto& declared = op.schema().arguments();
  const std::span arguments = std::span(stack).last(declared.size());
  c10::ScalarType type = at::autocast::get_autocast_dtype(c10::kCPU);
  bool is_meta = false;
  bool has_float32 = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor, int) {
      is_meta = is_meta || is_eligible(tensor);
      has_float32 = has_float32 || (is_eligible(tensor) && tensor.scalar_type() == c10::kFloat);
    });
  }
  if (!is_meta) return false;

  const c10::impl::ExcludeDispatchKeyGuard autocast_off(c10::DispatchKey::AutocastCPU);
  const Policy policy = found->second;
  if (policy == Policy::kFloat32 || (policy == Policy::kWidest && has_float32)) type = c10::kFloat;
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    if (policy != Policy::kFloat32Result) {
      cast_all(arguments[at], type);
    } else if (declared[at].name() == "dtype" && arguments[at].isNone()) {
      arguments[at] = c10::kFloat;
    }
  }
  op.callBoxed(stack);
  return true;
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/trace/kernel_choices.h"

#include <ATen/Context.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <limits>
#include <optional>

namespace ebbtide::torch_ext {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Result = std::optional<at::Tensor>;

Result cuda_dropout(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const double probability = arguments[1].toDouble();
  if (!arguments[2].toBool() || probability <= 0 || probability >= 1 || input.numel() == 0)
    return {};
  return std::get<0>(at::native_dropout(input, probability, true));
}

Result cuda_softmax(Arguments arguments, bool is_logarithm) {
  const at::Tensor& input = arguments[0].toTensor();
  if (input.scalar_type() != c10::kHalf ||
      arguments[2].toOptional<c10::ScalarType>() != c10::kFloat) {
    return {};
  }
  const std::int64_t dimension = arguments[1].toInt();
  return is_logarithm ? at::_log_softmax(input, dimension, true)
                      : at::_softmax(input, dimension, true);
}

struct Attention {
  explicit Attention(Arguments arguments)
      : query(arguments[0].toTensor()),
        key(arguments[1].toTensor()),
        value(arguments[2].toTensor()),
        mask(arguments[3].toOptional<at::Tensor>()),
        dropout(arguments[4].toDouble()),
        is_causal(arguments[5].toBool()),
        scale(arguments[6].toOptional<double>()) {}

  /// What every fused kernel asks for.
  [[nodiscard]] bool is_fusable() const {
    const auto suits = [&](const at::Tensor& tensor) {
      return tensor.dim() == 4 && tensor.size(0) == query.size(0) && tensor.stride(3) == 1 &&
             tensor.numel() > 0 && tensor.scalar_type() == query.scalar_type();
    };
    return suits(query) && suits(key) && suits(value);
  }

  [[nodiscard]] std::optional<at::Tensor> added_mask() const {
    if (!mask || mask->scalar_type() != c10::kBool) return mask;
    const auto hidden =
        at::scalar_tensor(-std::numeric_limits<double>::infinity(), query.options());
    return at::where(*mask, 0.0, hidden);
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  std::optional<at::Tensor> mask;
  double dropout;
  bool is_causal;
  std::optional<double> scale;
};

Result cuda_attention(const Attention& call) {
  if (!call.is_fusable() || call.query.scalar_type() == c10::kDouble) return {};
  const at::Context& flags = at::globalContext();
  const bool is_half = call.query.element_size() == 2;
  const std::int64_t width = call.query.size(3);
  if (flags.userEnabledFlashSDP() && is_half && !call.mask && width <= 256 && width % 8 == 0 &&
      width == call.value.size(3)) {
    return std::get<0>(at::_scaled_dot_product_flash_attention(
        call.query, call.key, call.value, call.dropout, call.is_causal, false, call.scale));
  }
  const std::int64_t alignment = is_half ? 8 : 4;
  if (!flags.userEnabledMemEfficientSDP() || width % alignment != 0 ||
      call.value.size(3) % alignment != 0 || call.key.size(1) != call.query.size(1)) {
    return {};
  }
  std::optional<at::Tensor> bias = call.added_mask();
  if (bias) {
    bias = bias->expand(
        {call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)});
  }
  const bool has_backward =
      c10::GradMode::is_enabled() &&
      (call.query.requires_grad() || call.key.requires_grad() || call.value.requires_grad());
  return std::get<0>(at::_scaled_dot_product_efficient_attention(call.query, call.key, call.value,
                                                                 bias, has_backward, call.dropout,
                                                                 call.is_causal, call.scale));
}

Result cpu_attention(const Attention& call) {
  if (!call.is_fusable() || !at::globalContext().userEnabledFlashSDP() || call.dropout != 0 ||
      call.query.size(3) != call.value.size(3) ||
      (call.mask && (call.mask->requires_grad() || call.mask->dim() % 2 != 0))) {
    return {};
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      call.query, call.key, call.value, 0, call.is_causal, call.added_mask(), call.scale));
}

}  // namespace

bool run_chosen_kernel(planner::DeviceKind kind, const c10::OperatorHandle& op,
                       torch::jit::Stack& stack) {
  const std::size_t count = op.schema().arguments().size();
  const Arguments arguments = torch::jit::last(stack, count);
  if (count == 0 || !arguments[0].isTensor() || !arguments[0].toTensor().is_meta()) return false;
  const auto& [name, overload] = op.operator_name();
  const bool is_cuda = kind == planner::DeviceKind::kCuda;
  Result result;
  if (name == "aten::scaled_dot_product_attention") {
    result = is_cuda ? cuda_attention(Attention(arguments)) : cpu_attention(Attention(arguments));
  } else if (is_cuda && name == "aten::dropout") {
    result = cuda_dropout(arguments);
  } else if (is_cuda && overload == "int" &&
             (name == "aten::softmax" || name == "aten::log_softmax")) {
    result = cuda_softmax(arguments, name == "aten::log_softmax");
  }
  if (!result) return false;
  torch::jit::drop(stack, count);
  stack.emplace_back(*std::move(result));
  return true;
}

}  // namespace ebbtide::torch_ext

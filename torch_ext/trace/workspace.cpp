#include "torch_ext/trace/workspace.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "torch_ext/op_work.h"
#include "torch_ext/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

using Arithmetic = OpTraits::Arithmetic;
using Tensors = std::vector<at::Tensor>;

std::int64_t dense_bytes(const at::Tensor& tensor) {
  return tensor.numel() * tensor.element_size();
}

template <typename Suits>
std::int64_t copy_bytes(const Tensors& tensors, const Suits& suits) {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += suits(tensor) ? 0 : dense_bytes(tensor);
  return bytes;
}

bool is_in_rows(const at::Tensor& tensor) {
  return tensor.is_contiguous();
}

bool is_in_an_image_layout(const at::Tensor& tensor) {
  return tensor.is_contiguous(tensor.suggest_memory_format());
}

bool is_in_rows_or_columns(const at::Tensor& tensor) {
  if (tensor.dim() < 2) return true;
  return (tensor.stride(-1) == 1 && tensor.stride(-2) >= tensor.size(-1)) ||
         (tensor.stride(-2) == 1 && tensor.stride(-1) >= tensor.size(-2));
}

Workspace convolution_workspace(bool is_cuda, bool is_backward, const Tensors& tensors) {
  const at::Tensor& image = tensors.at(is_backward ? 1 : 0);
  const at::Tensor& weight = tensors.at(is_backward ? 2 : 1);
  const std::int64_t copied_bytes = copy_bytes(tensors, is_in_an_image_layout);
  const std::int64_t gradient_bytes = is_backward ? dense_bytes(tensors[0]) : 0;
  if (!is_cuda) {
    // oneDNN copies all that it reads and makes to a layout of its own.
    return {copied_bytes + dense_bytes(image) + gradient_bytes + dense_bytes(weight),
            is_backward ? 0 : 1};
  }
  if (weight.numel() == weight.size(0) * weight.size(1)) return {copied_bytes};
  return {copied_bytes + std::max(dense_bytes(image), gradient_bytes), is_backward ? 0 : 1, true};
}

}  // namespace

Workspace workspace_of(planner::DeviceKind kind, const OpSite& site) {
  Tensors tensors;
  for (const c10::IValue& argument : site.arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor, int) {
      if (tensor.defined() && is_plain(tensor)) tensors.push_back(tensor);
    });
  }
  const bool is_cuda = kind == planner::DeviceKind::kCuda;
  const Arithmetic arithmetic = site.traits.arithmetic;
  if (arithmetic == Arithmetic::kConvolution || arithmetic == Arithmetic::kConvolutionBackward) {
    return convolution_workspace(is_cuda, arithmetic != Arithmetic::kConvolution, tensors);
  }
  if (arithmetic == Arithmetic::kProduct) return {copy_bytes(tensors, is_in_rows_or_columns)};
  if (arithmetic == Arithmetic::kAttentionBackward && is_cuda) {
    return {4 * tensors.at(1).numel() + copy_bytes({tensors[0]}, is_in_rows)};
  }
  const std::string_view name = site.traits.name;
  if (is_cuda && name == "aten::_softmax_backward_data") {
    return {dense_bytes(tensors.at(0)) + copy_bytes({tensors[0]}, is_in_rows)};
  }
  if (name.find("softmax") != std::string_view::npos ||
      name.find("layer_norm") != std::string_view::npos) {
    return {copy_bytes(tensors, is_in_rows)};
  }
  if (name.find("_norm") != std::string_view::npos || name.find("pool") != std::string_view::npos) {
    return {copy_bytes(tensors, is_in_an_image_layout)};
  }
  return {};
}

}  // namespace ebbtide::torch_ext

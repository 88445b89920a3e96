#include "torch_ext/replay/sliced_op.h"

#include <ATen/ops/_softmax_backward_data.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "planner/slicing.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {

std::int64_t independent_rows(const OpTraits& traits, c10::DispatchKeySet keys,
                              c10::ArrayRef<c10::IValue> arguments) {
  // Kernels pick their loads, and so their order of summing, by the alignment of each row.
  constexpr std::int64_t kAlignedElements = 64;
  if (!traits.is_sliceable || c10::GradMode::is_enabled() || !is_plain_dispatch(keys)) return 0;
  const at::Tensor& gradient = arguments[0].toTensor();
  const at::Tensor& output = arguments[1].toTensor();
  const auto suits = [&](const at::Tensor& tensor) {
    return is_plain(tensor) && !tensor.is_neg() && !tensor._fw_grad(0).defined() &&
           tensor.scalar_type() == arguments[3].toScalarType();
  };
  if (!suits(gradient) || !suits(output) || gradient.sizes() != output.sizes() ||
      output.dim() < 2 || output.numel() == 0 || arguments[2].toInt() % output.dim() == 0) {
    return 0;
  }
  return output.numel() / output.size(0) % kAlignedElements == 0 ? output.size(0) : 0;
}

bool run_in_slices(std::int64_t rows, Invocation& call) {
  const auto arguments = call.arguments;
  const at::Tensor& gradient = arguments[0].toTensor();
  const at::Tensor& output = arguments[1].toTensor();
  const std::int64_t stride = planner::rows_per_slice(rows, output.numel() * output.element_size());
  if (stride == rows || output.is_meta()) return false;
  at::Tensor result = output.new_empty(output.sizes());
  {
    const BareDispatch bare;
    for (std::int64_t first = 0; first < rows; first += stride) {
      const std::int64_t count = std::min(stride, rows - first);
      at::Tensor part = result.narrow(0, first, count);
      at::_softmax_backward_data_out(part, gradient.narrow(0, first, count),
                                     output.narrow(0, first, count), arguments[2].toInt(),
                                     output.scalar_type());
    }
  }
  call.return_instead({std::move(result)});
  return true;
}

}  // namespace ebbtide::torch_ext

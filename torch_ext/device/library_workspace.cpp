#include "torch_ext/device/library_workspace.h"

#include <ATen/Context.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "torch_ext/device/drivers.h"
#include "torch_ext/ops/op_work.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

bool may_call_blas(const OpTraits& traits) {
  // Without cuDNN, a convolution is a product.
  return traits.workspace == WorkspaceClass::kBlas ||
         (traits.workspace == WorkspaceClass::kConvolution &&
          !at::globalContext().userEnabledCuDNN());
}

const c10::IValue& argument_named(const OpSite& site, std::string_view name) {
  return site.arguments.at(site.op.schema().argumentIndexWithName(name).value_or(-1));
}

}  // namespace

std::int64_t blas_workspace_bytes(const OpTraits& traits, c10::DeviceType type) {
  return type == c10::kCUDA && may_call_blas(traits) ? cublas_workspace_bytes() : 0;
}

std::int64_t scratch_allowance_bytes(const OpSite& site, c10::Device device) {
  if (site.traits.workspace == WorkspaceClass::kDropoutState) {
    // Each thread that the card runs at once has a generator of up to this size.
    constexpr std::int64_t kGeneratorBytes = 48;
    const runtime::Driver* driver = find_driver(device.type());
    return driver == nullptr ? 0 : kGeneratorBytes * driver->resident_blocks(device.index(), 1);
  }
  if (site.traits.workspace != WorkspaceClass::kScatter ||
      !at::globalContext().deterministicAlgorithms()) {
    return 0;
  }
  // An index for each dimension, and this many for their sum and for both sides of the sort.
  constexpr std::int64_t kSortedArrays = 10;
  const at::Tensor& index = argument_named(site, "index").toTensor();
  return index.numel() * std::int64_t{sizeof(std::int64_t)} * (index.dim() + kSortedArrays);
}

std::int64_t rnn_allowance_bytes(const OpSite& site) {
  // By cuDNN's number for the kind of cell: with ReLU, with tanh, LSTM, GRU.
  constexpr std::array<std::int64_t, 4> kGates{1, 1, 4, 3};
  // Beside its gates a cell keeps its state, its output, and that output after dropout.
  constexpr std::int64_t kOtherVectors = 4;
  const auto number = [&](std::string_view name) { return argument_named(site, name).toInt(); };
  const at::Tensor& input = argument_named(site, "input").toTensor();
  const std::int64_t input_bytes = input.numel() * input.element_size();
  const std::int64_t directions = argument_named(site, "bidirectional").toBool() ? 2 : 1;
  const std::int64_t output_bytes =
      input_bytes / std::max<std::int64_t>(input.size(-1), 1) * number("hidden_size") * directions;
  const std::int64_t reserve_bytes =
      output_bytes * number("num_layers") * (kGates.at(number("mode")) + kOtherVectors);
  std::int64_t state_bytes = 0;
  for (const std::string_view name : {"weight", "hx", "cx"}) {
    for_each_tensor(argument_named(site, name),
                    [&](const at::Tensor& tensor, int) { state_bytes += element_bytes(tensor); });
  }
  // Only cuDNN knows its workspace, which is taken to be as large as the reserve. Backward makes no
  // reserve, but gradients, and dense copies of the output and of its gradient.
  const std::int64_t both_ways_bytes = reserve_bytes + input_bytes + output_bytes + 2 * state_bytes;
  const bool is_backward = site.traits.workspace == WorkspaceClass::kRnnBackward;
  return both_ways_bytes + (is_backward ? input_bytes + output_bytes : reserve_bytes);
}

}  // namespace ebbtide::torch_ext

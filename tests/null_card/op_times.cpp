// Gives the null card's kernels their lengths, from the tensors of the op that launched them.
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <string_view>

#include "tests/null_card/kernels.h"

namespace ebbtide::null_card {
namespace {

using Values = std::span<const c10::IValue>;

struct RunningOp final : at::ObserverContext {
  void add_operands(Values values) {
    for (const c10::IValue& value : values) {
      if (value.isTensorList()) add_operands(value.toListRef());
      if (value.isTensor()) add_operand(value.toTensor());
    }
  }

  void add_operand(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda() || !tensor.has_storage() ||
        tensor.key_set().has(c10::DispatchKey::Python)) {
      return;
    }
    // Ebbtide would take any other way of asking for the pointer as a custom kernel's.
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    if (const void* data = storage._mutable_data_ptr_no_checks().get()) {
      operands.push_back({data, std::min(tensor.nbytes(), storage.nbytes())});
    }
  }

  c10::SmallVector<Operand, 8> operands;
  /// Of the op that has called this one.
  std::optional<cudaStream_t> outer_stream;
  double flops = 0;
};

/// These only write their first argument, or read a few rows of it.
bool skips_first_argument(std::string_view name) {
  constexpr std::array kNames{"aten::copy_",        "aten::fill_", "aten::gather",
                              "aten::index_select", "aten::index", "aten::nll_loss_forward"};
  return std::ranges::count(kNames, name) > 0;
}

/// Operands are [batch, position, head, width]. Backward's begin with the output's gradient.
double attention_flops(std::string_view name, Values inputs) {
  const bool is_flash = name.starts_with("aten::_flash_attention");
  if (!is_flash && !name.starts_with("aten::_efficient_attention")) return 0;
  const bool is_backward = name.ends_with("backward");
  const at::Tensor& query = inputs[is_backward ? 1 : 0].toTensor();
  const at::Tensor& key = inputs[is_backward ? 2 : 1].toTensor();
  const bool is_causal = is_flash && inputs[is_backward ? 11 : 8].toBool();
  return (is_backward ? 10.0 : 4.0) * query.numel() * key.size(1) / (is_causal ? 2 : 1);
}

std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& call) {
  auto op = std::make_unique<RunningOp>();
  const std::string_view name = call.name();
  op->outer_stream = std::exchange(untimed_stream(), std::nullopt);
  if (name.starts_with("aten::") || name.starts_with("bitsandbytes::")) {
    op->add_operands(Values(call.inputs()).subspan(skips_first_argument(name) ? 1 : 0));
  }
  op->flops = attention_flops(name, call.inputs());
  return op;
}

void end_op(const at::RecordFunction& call, at::ObserverContext* context) {
  auto& op = static_cast<RunningOp&>(*context);
  const std::optional<cudaStream_t> stream = std::exchange(untimed_stream(), op.outer_stream);
  if (!stream) return;
  op.add_operands(call.outputs());
  add_kernel_time(*stream, op.flops, op.operands);
}

[[gnu::constructor]] void observe_ops() {
  at::addGlobalCallback(at::RecordFunctionCallback(&begin_op, &end_op)
                            .needsInputs(true)
                            .needsOutputs(true)
                            .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace
}  // namespace ebbtide::null_card

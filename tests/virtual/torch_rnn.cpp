// A toy in place of cuDNN's RNN. It allocates, and writes its hidden state, in the same order.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/sin.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "tests/virtual/torch_device.h"

namespace ebbtide::virtual_device {
namespace {

class RnnArguments {
 public:
  RnnArguments(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : schema_(op.schema()), values_(torch::jit::pop(stack, schema_.arguments().size())) {}

  [[nodiscard]] const at::Tensor& tensor(std::string_view name) const {
    return find(name).toTensor();
  }
  [[nodiscard]] at::Tensor first_weight() const { return find("weight").toTensorList().get(0); }

  /// As large as the input for each gate.
  [[nodiscard]] at::Tensor make_gates() const {
    constexpr std::int64_t kLstmMode = 2;
    const at::Tensor& input = tensor("input");
    return input.new_empty(
        {find("mode").toInt() == kLstmMode ? 4 : 1, input.size(0), input.size(1)});
  }

 private:
  [[nodiscard]] const c10::IValue& find(std::string_view name) const {
    return values_.at(schema_.argumentIndexWithName(name).value_or(-1));
  }

  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> values_;
};

void rnn_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RnnArguments arguments(op, *stack);
  at::Tensor output = at::empty_like(arguments.tensor("input"));
  const at::Tensor hidden = arguments.tensor("hx").clone();
  const at::Tensor cell = hidden.clone();
  const at::Tensor weight_buffer = arguments.first_weight().clone();
  const at::Tensor workspace = arguments.make_gates();
  const at::Tensor reserve = arguments.make_gates();
  const at::Tensor& dropout_state = arguments.tensor("dropout_state");
  dropout_state.add_(cell.fill_(1));
  reserve.copy_(workspace.copy_(arguments.tensor("input")).add_(dropout_state));
  at::sin_out(output, reserve.select(0, 0));
  torch::jit::push(*stack, output, hidden, cell, reserve, weight_buffer);
}

void rnn_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RnnArguments arguments(op, *stack);
  const at::Tensor slope = arguments.tensor("reserve").cos_().select(0, 0);
  const at::Tensor input_gradient = arguments.tensor("grad_output").mul(slope);
  const at::Tensor workspace = arguments.make_gates();
  torch::jit::push(*stack, input_gradient, at::Tensor(), at::Tensor(),
                   std::vector{at::zeros_like(arguments.first_weight())});
}

}  // namespace

void register_rnn() {
  // Never destroyed, as torch's own are not.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                     __FILE__, __LINE__);
  library->impl("_cudnn_rnn", torch::CppFunction::makeFromBoxedFunction<&rnn_forward>());
  library->impl("_cudnn_rnn_backward", torch::CppFunction::makeFromBoxedFunction<&rnn_backward>());
}

}  // namespace ebbtide::virtual_device

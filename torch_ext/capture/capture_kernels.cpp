#include "torch_ext/capture/capture_kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/contiguous_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/dropout_ops.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/layer_norm_ops.h>
#include <ATen/ops/linear_ops.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/narrow_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/reshape_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/sigmoid_backward_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/silu_backward_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/tanh_backward_ops.h>
#include <ATen/ops/tanh_ops.h>
#include <ATen/ops/threshold_backward_ops.h>
#include <ATen/ops/to_ops.h>
#include <torch/library.h>

#include <array>
#include <optional>
#include <type_traits>
#include <utility>

#include "torch_ext/capture/op_capture.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

constexpr c10::DispatchKeySet kKeysBelow(c10::DispatchKeySet::FULL_AFTER, kCaptureKey);

class BoxedInvocation final : public Invocation {
 public:
  BoxedInvocation(const c10::OperatorHandle& op, const OpTraits& traits, c10::DispatchKeySet keys,
                  torch::jit::Stack& stack)
      : Invocation(op, traits, keys),
        stack_(stack),
        base_(stack.size() - traits.argument_count),
        kept_(stack.end() - traits.argument_count, stack.end()) {
    arguments = kept_;
  }

  void run() override {
    if (std::exchange(has_run_, true)) replace_top(kept_);
    op.redispatchBoxed(keys, &stack_);
    results = torch::jit::last(stack_, traits.result_count);
  }

  void return_instead(torch::jit::Stack values) override {
    replace_top(values);
    results = torch::jit::last(stack_, traits.result_count);
  }

 private:
  void replace_top(c10::ArrayRef<c10::IValue> values) {
    stack_.resize(base_);
    stack_.insert(stack_.end(), values.begin(), values.end());
  }

  torch::jit::Stack& stack_;
  std::size_t base_;
  /// The kernel takes the arguments off the stack.
  c10::SmallVector<c10::IValue, 8> kept_;
  bool has_run_ = false;
};

void capture_boxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  keys = keys & kKeysBelow;
  const OpTraits& traits = traits_of(op);
  if (may_pass_unseen(op, traits, keys)) return op.redispatchBoxed(keys, stack);
  BoxedInvocation call(op, traits, keys, *stack);
  capture(call);
}

/// Arguments as IValues. Tensors among them are borrowed: taking a reference to one that Python
/// owns would take the interpreter's lock.
template <std::size_t kCount>
class BorrowedValues {
 public:
  template <typename... Values>
  explicit BorrowedValues(const Values&... values) : values_{borrow(values)...} {}
  BorrowedValues(const BorrowedValues&) = delete;
  BorrowedValues& operator=(const BorrowedValues&) = delete;
  ~BorrowedValues() {
    for (c10::IValue& value : values_) {
      if (value.isTensor()) c10::MaybeOwnedTraits<c10::IValue>::destroyBorrow(value);
    }
  }

  [[nodiscard]] c10::ArrayRef<c10::IValue> get() const { return values_; }

 private:
  static c10::IValue borrow(const at::Tensor& tensor) {
    return c10::MaybeOwnedTraits<at::Tensor>::createBorrow(tensor);
  }
  static c10::IValue borrow(const std::optional<at::Tensor>& tensor) {
    return tensor ? borrow(*tensor) : c10::IValue();
  }
  template <typename Other>
  static c10::IValue borrow(const Other& value) {
    return value;
  }

  std::array<c10::IValue, kCount> values_;
};

/// The capture for an op that returns one tensor: a new one, or its first argument. Boxing and
/// unboxing the call would cost as much as all the rest of a planned op's bookkeeping.
template <typename Signature>
class UnboxedKernel;

template <typename Result, typename Self, typename... Rest>
class UnboxedKernel<Result(Self, Rest...)> {
 public:
  using Redispatch = Result (*)(c10::DispatchKeySet, Self, Rest...);

  UnboxedKernel(const c10::OperatorHandle& op, Redispatch redispatch)
      : op_(op), traits_(traits_of(op)), redispatch_(redispatch) {}

  Result operator()(c10::DispatchKeySet keys, Self self, Rest... rest) const {
    keys = keys & kKeysBelow;
    const auto pass_on = [&]() -> Result { return redispatch_(keys, self, rest...); };
    if (may_pass_unseen(op_, traits_, keys)) return pass_on();
    const BorrowedValues<1 + sizeof...(Rest)> arguments(self, rest...);
    Call<decltype(pass_on)> call(*this, keys, arguments.get(), pass_on);
    capture(call);
    if constexpr (kIsInPlace) {
      return self;
    } else {
      return std::move(call.result).toTensor();
    }
  }

 private:
  static constexpr bool kIsInPlace = std::is_reference_v<Result>;

  template <typename PassOn>
  struct Call final : Invocation {
    Call(const UnboxedKernel& kernel, c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> values,
         const PassOn& pass_on)
        : Invocation(kernel.op_, kernel.traits_, keys), pass_on(pass_on) {
      arguments = values;
    }

    void run() override {
      if constexpr (kIsInPlace) {
        pass_on();
        results = arguments.slice(0, 1);
      } else {
        results = result = pass_on();
      }
    }
    void return_instead(torch::jit::Stack values) override {
      results = result = std::move(values.front());
    }

    const PassOn& pass_on;
    c10::IValue result;
  };

  c10::OperatorHandle op_;
  const OpTraits& traits_;
  Redispatch redispatch_;
};

template <typename Op>
void register_unboxed(torch::Library& library) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  library.impl(c10::toString(op.operator_name()).c_str(),
               UnboxedKernel<typename Op::schema>(op, &Op::redispatch));
}

template <typename... Ops>
void register_all_unboxed(torch::Library& library) {
  (register_unboxed<Ops>(library), ...);
}

}  // namespace

void install_capture_kernels() {
  // Never destroyed: a thread may still have the key on while the process exits.
  static auto* const all =
      new torch::Library(torch::Library::IMPL, "_", kCaptureKey, __FILE__, __LINE__);
  all->fallback(torch::CppFunction::makeFromBoxedFunction<&capture_boxed>());

  static auto* const aten =
      new torch::Library(torch::Library::IMPL, "aten", kCaptureKey, __FILE__, __LINE__);
  // Half of all calls only make a view. These skip the capture.
  for (const char* name :
       {"_reshape_alias", "_unsafe_view", "alias", "as_strided", "expand", "permute", "select.int",
        "slice.Tensor", "split.Tensor", "split_with_sizes", "squeeze.dim", "t", "transpose.int",
        "unbind.int", "unsqueeze", "view"}) {
    aten->impl(name, torch::CppFunction::makeFallthrough());
  }
  // The most frequent of the others. They behave the same with or without an entry here.
  using namespace at::_ops;  // NOLINT(google-build-using-namespace)
  register_all_unboxed<_softmax, _softmax_backward_data, _to_copy, add_Tensor, add__Tensor, addmm,
                       bmm, at::_ops::clone, contiguous, copy_, at::_ops::detach, div_Scalar,
                       div_Tensor, div__Scalar, at::_ops::dropout, gelu, gelu_backward, layer_norm,
                       linear, matmul, mean_dim, mm, mul_Scalar, mul_Tensor, mul__Tensor, narrow,
                       neg, pow_Tensor_Scalar, relu, relu_, reshape, rsqrt, sigmoid, sigmoid_,
                       sigmoid_backward, silu, silu_backward, sub_Tensor, sum_dim_IntList,
                       at::_ops::tanh, tanh_, tanh_backward, threshold_backward, to_dtype>(*aten);
}

}  // namespace ebbtide::torch_ext

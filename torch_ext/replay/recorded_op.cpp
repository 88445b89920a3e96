#include "torch_ext/replay/recorded_op.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <utility>

#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

void put(c10::IValue& argument, std::int32_t element, at::Tensor tensor) {
  if (element < 0) {
    argument = std::move(tensor);
  } else {
    argument.toList().set(element, std::move(tensor));
  }
}

/// Lists are shared between copies of an IValue, so those that will be changed are copied.
std::vector<c10::IValue> copy_arguments(c10::ArrayRef<c10::IValue> arguments,
                                        const std::vector<RecordedOp::Slot>& slots) {
  std::vector<c10::IValue> copy = arguments.vec();
  int copied = -1;
  for (const RecordedOp::Slot& slot : slots) {
    if (slot.element >= 0 && std::exchange(copied, slot.argument) != slot.argument) {
      copy[slot.argument] = copy[slot.argument].toList().copy();
    }
  }
  return copy;
}

}  // namespace

RecordedOp::RecordedOp(ManagedDevice& device, const OpSite& site, std::vector<Slot> slots,
                       std::optional<RandomState> random_state, bool writes_input)
    : device_(device),
      op_(site.op),
      traits_(site.traits),
      arguments_(copy_arguments(site.arguments, slots)),
      slots_(std::move(slots)),
      flags_(device.is_accelerator() ? device.torch_device().type() : c10::kCPU,
             site.traits.is_pointwise),
      random_state_(std::move(random_state)),
      writes_input_(writes_input) {
  for (const Slot& slot : slots_) put(arguments_[slot.argument], slot.element, {});
}

at::Tensor RecordedOp::make_tensor(const Slot& slot, std::span<runtime::Buffer* const> inputs,
                                   Buffers& made) {
  if (slot.source == Slot::Source::kLiteral) return slot.literal;
  at::Tensor tensor;
  if (slot.source == Slot::Source::kInput) {
    c10::Storage storage = storage_of(*inputs[slot.input_or_bytes]);
    TORCH_CHECK(
        slot.view.fits(storage), "ebbtide: ", traits_.name,
        " cannot be recomputed, because the memory of one of its inputs has been freed with "
        "resize_. Pass recompute=False.");
    tensor = slot.view.over(std::move(storage));
  } else {
    std::unique_ptr<runtime::Buffer> fresh = device_.allocate(slot.input_or_bytes);
    tensor = slot.view.over(storage_of(*fresh));
    if (slot.source == Slot::Source::kScratch) tensor.zero_();
    if (slot.source == Slot::Source::kFilled) made.push_back(std::move(fresh));
  }
  // Some kernels choose their path by it.
  if (slot.requires_grad) tensor.set_requires_grad(true);
  return tensor;
}

RecordedOp::Buffers RecordedOp::run(std::span<runtime::Buffer* const> inputs) {
  Buffers made;
  if (writes_input_) made.emplace_back();
  torch::jit::Stack stack = copy_arguments(arguments_, slots_);
  for (const Slot& slot : slots_) {
    put(stack[slot.argument], slot.element, make_tensor(slot, inputs, made));
  }
  std::optional<RandomState::Loan> loan;
  if (random_state_ && traits_.generator >= 0) {
    stack[traits_.generator] = random_state_->fork();
  } else if (random_state_) {
    loan.emplace(*random_state_);
  }
  op_.callBoxed(stack);

  const auto* wanted = outputs_.begin();
  std::int32_t position = 0;
  for (const c10::IValue& result : stack) {
    for_each_tensor(result, [&](const at::Tensor& tensor, int) {
      if (wanted == outputs_.end() || position++ != wanted->position) return;
      if (tensor.defined() && std::cmp_equal(tensor.storage().nbytes(), wanted->bytes)) ++wanted;
      made.push_back(tensor.defined() ? std::make_unique<StorageBuffer>(tensor.storage())
                                      : nullptr);
    });
  }
  TORCH_CHECK(
      wanted == outputs_.end(), "ebbtide: ", traits_.name,
      " gave a result of another size when it was recomputed. Mark it \"never_recompute\".");
  return made;
}

RecordedOp::Buffers RecordedOp::replay(std::span<runtime::Buffer* const> inputs) {
  RECORD_USER_SCOPE("ebbtide::recompute");
  const runtime::NamedRange range(device_.driver(), "ebbtide::recompute");
  const c10::OptionalStreamGuard stream(device_.home_stream());
  const BareDispatch bare(flags_.excluded_keys());
  const NumericFlags::Scope flags(flags_);
  // An op that writes its input may have done so before it ran out of memory.
  return writes_input_ ? run(inputs) : device_.with_retries([&] { return run(inputs); });
}

}  // namespace ebbtide::torch_ext

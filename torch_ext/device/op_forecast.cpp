#include "torch_ext/device/op_forecast.h"

#include <ATen/Context.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "runtime/support/hash.h"
#include "torch_ext/device/library_workspace.h"
#include "torch_ext/ops/op_work.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

constexpr std::size_t kMostKnownOps = 1 << 16;

c10::IValue on_meta(const c10::IValue& argument) {
  if (argument.isDevice()) return c10::Device(c10::kMeta);
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return argument;
    return tensor.new_empty_strided(tensor.sizes(), tensor.strides(),
                                    tensor.options().device(c10::kMeta));
  }
  if (!argument.isTensorList() && !argument.isOptionalTensorList()) return argument;
  c10::impl::GenericList list = argument.toList().copy();
  for (std::size_t index = 0; index < list.size(); ++index)
    list.set(index, on_meta(list.get(index)));
  return list;
}

/// The size of the op's new outputs, where a run on shapes alone can tell.
std::optional<std::int64_t> output_bytes_from_shapes(const OpSite& site) {
  if (!site.traits.is_aten) return std::nullopt;
  std::int64_t written_bytes = 0;
  bool may_grow = site.traits.name.starts_with("aten::resize");
  for (const std::uint8_t position : site.traits.written) {
    may_grow = may_grow || site.op.schema().arguments()[position].is_out();
    for_each_tensor(site.arguments[position],
                    [&](const at::Tensor& tensor, int) { written_bytes += element_bytes(tensor); });
  }
  if (!site.traits.written.empty() && !may_grow) return 0;
  try {
    const BareDispatch bare;
    torch::jit::Stack stack;
    for (const c10::IValue& argument : site.arguments) stack.push_back(on_meta(argument));
    site.op.callBoxed(stack);
    std::int64_t bytes = 0;
    for (const c10::IValue& result : stack) {
      for_each_tensor(result, [&](const at::Tensor& tensor, int) {
        if (tensor.defined()) bytes += tensor.numel() * tensor.element_size();
      });
    }
    return bytes > written_bytes ? bytes : 0;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

/// Convolutions work on channels in whole blocks, which for three is several times the memory.
std::int64_t padding_bytes(const OpSite& site, std::int64_t output_bytes) {
  using enum OpTraits::Arithmetic;
  constexpr std::int64_t kBlockChannels = 16;
  const bool is_backward = site.traits.arithmetic == kConvolutionBackward;
  if (!is_backward && site.traits.arithmetic != kConvolution) return 0;
  const auto padding = [](std::int64_t bytes, std::int64_t channels) {
    return channels == 0 ? 0 : bytes / channels * (-channels & (kBlockChannels - 1));
  };
  // Forward takes the input and the weight; backward, the output's gradient and the input.
  const at::Tensor& first = site.arguments[0].toTensor();
  const at::Tensor& second = site.arguments[1].toTensor();
  if (first.dim() < 2 || second.dim() < 2) return 0;
  return padding(element_bytes(first), first.size(1)) +
         (is_backward ? 2 * padding(element_bytes(second), second.size(1))
                      : padding(output_bytes, second.size(0)));
}

/// Its kernel may convert inputs to one type first, or be made of several others. A conjugate or
/// negative view counts as another type.
bool mixes_types(const OpSite& site) {
  std::optional<c10::ScalarType> first_type;
  return std::ranges::any_of(site.arguments, [&](const c10::IValue& argument) {
    if (!argument.isTensor() || element_bytes(argument.toTensor()) == 0 ||
        argument.toTensor().dim() == 0)
      return false;
    if (argument.toTensor().is_conj() || argument.toTensor().is_neg()) return true;
    const c10::ScalarType type = argument.toTensor().scalar_type();
    return std::exchange(first_type, type).value_or(type) != type;
  });
}

/// Products and ops on images may copy all that they read and make to another layout; most other
/// ops, one or the other.
std::int64_t guessed_copy_bytes(const OpSite& site, std::int64_t input_bytes,
                                std::int64_t output_bytes) {
  const OpTraits& traits = site.traits;
  if (traits.is_pointwise && !mixes_types(site)) return 0;
  return traits.is_heavy || traits.workspace == WorkspaceClass::kResampling
             ? input_bytes + output_bytes
             : std::max(input_bytes, output_bytes);
}

OpExpectation guess_from_shapes(const OpSite& site, std::int64_t input_bytes) {
  if (site.traits.workspace == WorkspaceClass::kRnn ||
      site.traits.workspace == WorkspaceClass::kRnnBackward) {
    return {rnn_allowance_bytes(site)};
  }
  const std::optional<std::int64_t> certain_bytes = output_bytes_from_shapes(site);
  const std::int64_t output_bytes = certain_bytes.value_or(input_bytes);
  return {output_bytes + guessed_copy_bytes(site, input_bytes, output_bytes) +
              padding_bytes(site, output_bytes),
          certain_bytes.value_or(0)};
}

}  // namespace

/// Leaves out floating-point numbers, which change from step to step and never change a size.
void OpForecast::describe(const c10::IValue& argument) {
  const auto add = [&](std::int64_t number) { op_key_ = runtime::mix(op_key_, number); };
  if (argument.isInt()) add(argument.toInt());
  if (argument.isBool()) add(argument.toBool() ? 1 : 0);
  if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef()) describe(element);
  }
  if (!argument.isTensor() || element_bytes(argument.toTensor()) == 0) return;
  const at::Tensor& tensor = argument.toTensor();
  input_bytes_ += element_bytes(tensor);
  add(static_cast<int>(tensor.scalar_type()));
  std::ranges::for_each(tensor.sizes(), add);
  std::ranges::for_each(tensor.strides(), add);
}

OpExpectation OpForecast::expect(const OpSite& site, double rounding_share) {
  const OpTraits& traits = site.traits;
  op_key_ = runtime::mix(traits.hash, at::globalContext().deterministicAlgorithms() ? 1 : 0);
  input_bytes_ = 0;
  for (const c10::IValue& argument : site.arguments) describe(argument);
  is_erratic_ = has_erratic_size(traits);
  if (const auto known = known_ops_.find(op_key_); known != known_ops_.end()) return known->second;
  if (site.planned_bytes) return {*site.planned_bytes};
  OpExpectation guess = guess_from_shapes(site, input_bytes_);
  guess.likely_bytes +=
      blas_workspace_bytes(traits, device_.type()) + scratch_allowance_bytes(site, device_);
  guess.likely_bytes +=
      static_cast<std::int64_t>(rounding_share * static_cast<double>(guess.likely_bytes));
  return guess;
}

std::int64_t OpForecast::replay_start_up_bytes(const OpTraits& traits) {
  const std::int64_t bytes = blas_workspace_bytes(traits, device_.type());
  const std::size_t thread = std::hash<std::thread::id>()(std::this_thread::get_id());
  return bytes > 0 && replayed_.insert(runtime::mix(traits.hash, thread)).second ? bytes : 0;
}

std::int64_t OpForecast::learn(const Stat& before, const Stat& after, std::int64_t output_bytes) {
  // Resetting the allocator's peak would spoil it for the user, so the rise is bounded instead: by
  // all that the op allocated, and by the peak so far. It is exact when the op sets a new peak.
  const bool is_exact = after.peak > before.peak;
  const std::int64_t kept_bytes = std::max<std::int64_t>(after.current - before.current, 0);
  const std::int64_t bound_bytes = std::max(
      std::min(after.allocated - before.allocated, after.peak - before.current), kept_bytes);
  if (known_ops_.size() >= kMostKnownOps) known_ops_.clear();
  const auto [entry, is_new] = known_ops_.try_emplace(op_key_);
  OpExpectation& known = entry->second;
  // Every bound holds, so the lowest is the best.
  const bool has_lower_bound =
      !is_new && !is_exact && !is_erratic_ && known.likely_bytes < bound_bytes;
  known.likely_bytes = has_lower_bound ? std::max(known.likely_bytes, kept_bytes) : bound_bytes;
  // What stays beyond the outputs, such as cuBLAS's workspace, is allocated only once.
  if (is_exact && !is_erratic_) known.certain_bytes = bound_bytes - kept_bytes + output_bytes;
  if (!is_erratic_) known.certain_bytes = std::max(known.certain_bytes, output_bytes);
  known.certain_bytes = std::min(known.certain_bytes, known.likely_bytes);
  known.is_known = !is_erratic_ && !is_new;
  return known.likely_bytes;
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/ops/op_traits.h"

#include <ATen/Context.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <string_view>

namespace ebbtide::torch_ext {
namespace {

using Names = std::initializer_list<std::string_view>;
using Repeatability = OpTraits::Repeatability;
using Role = OpTraits::Role;

bool is_one_of(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

bool mentions(std::string_view name, Names parts) {
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

/// Follows the list in the documentation of torch.use_deterministic_algorithms.
Repeatability repeatability_of(std::string_view name) {
  // Uninitialised or resized memory, state outside the arguments, or no deterministic kernel.
  if (mentions(name, {"empty", "resize", "_rnn", "lstm", "histc", "bincount", "max_unpool",
                      "ctc_loss", "index_reduce", "scatter_reduce", "pin_memory", "_foreach",
                      "_lazy_clone", "from_file", "_stats", "_assert", "_backward"}) ||
      is_one_of(name,
                {"set_", "put", "put_", "median", "nanmedian", "kthvalue", "record_stream"})) {
    return Repeatability::kNever;
  }
  if (mentions(name, {"index_put", "index_copy", "masked_index_put"})) {
    return Repeatability::kIfDeterministic;
  }
  if (mentions(name, {"index_add", "cumsum", "cumprod", "nll_loss2d", "segment_reduce"}) ||
      name.starts_with("scatter")) {
    return Repeatability::kOnCpuOrIfDeterministic;
  }
  return mentions(name, {"convolution", "conv_"}) ? Repeatability::kConvolution
                                                  : Repeatability::kAlways;
}

OpTraits::Arithmetic arithmetic_of(std::string_view name) {
  using enum OpTraits::Arithmetic;
  if (mentions(name, {"empty"})) return kNothing;
  if (is_one_of(name, {"mm", "addmm", "bmm", "baddbmm", "addbmm", "addmm_", "baddbmm_"}))
    return kProduct;
  if (name == "convolution" || name == "_convolution") return kConvolution;
  if (name == "convolution_backward") return kConvolutionBackward;
  if (!name.starts_with("_scaled_dot_product_")) return kLight;
  return name.ends_with("_backward") ? kAttentionBackward : kAttention;
}

Role role_of(const c10::OperatorHandle& op, std::string_view name, bool writes) {
  if (name == "lift_fresh") return Role::kLift;
  if (name == "detach") return Role::kDetach;
  if (name == "_has_compatible_shallow_copy_type") return Role::kRebind;
  if (op.hasTag(at::Tag::inplace_view) && !mentions(name, {"resize", "set_"})) {
    return Role::kReshapesInPlace;
  }
  const auto makes_tensor = [](const c10::Argument& result) {
    const bool is_tensor = result.type()->str().find("Tensor") != std::string::npos;
    return is_tensor && result.alias_info() == nullptr;
  };
  if (name == "_unsafe_view") return Role::kInert;
  return writes || std::ranges::any_of(op.schema().returns(), makes_tensor) ? Role::kCompute
                                                                            : Role::kInert;
}

bool is_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

OpTraits describe(const c10::OperatorHandle& op) {
  OpTraits traits;
  traits.name = op.operator_name().name;
  traits.hash = std::hash<std::string>{}(traits.name + op.operator_name().overload_name);
  traits.argument_count = op.schema().arguments().size();
  traits.result_count = op.schema().returns().size();
  traits.is_composite = is_composite(op);
  const bool is_aten = traits.is_aten = traits.name.starts_with("aten::");
  const std::string_view name = std::string_view(traits.name).substr(traits.name.find("::") + 2);
  // Their schemas do not own up to what they write.
  traits.is_collective = traits.name.starts_with("c10d::");
  const bool is_batch_norm = is_aten && mentions(name, {"batch_norm"}) &&
                             !mentions(name, {"backward", "_no_", "functional"});

  std::uint8_t position = 0;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const std::string& label = argument.name();
    if (is_batch_norm && label.starts_with("running_")) {
      traits.statistics.push_back(position);
    } else if (traits.is_collective || (is_aten && label == "dropout_state") ||
               (argument.alias_info() != nullptr && argument.alias_info()->isWrite())) {
      traits.written.push_back(position);
    }
    if (is_aten && label == "training") traits.training = position;
    if (is_aten && label == "generator") traits.generator = position;
    if (is_aten && label == "dropout_p") traits.dropout_probability = position;
    if (is_aten && label == "device") traits.device = position;
    ++position;
  }
  if (!is_aten) {
    // The profiler's own ops come and go with it, and are no part of a step.
    if (traits.name.starts_with("profiler::")) traits.role = Role::kInert;
    return traits;
  }
  traits.role = role_of(op, name, !traits.written.empty());
  traits.repeatability =
      op.hasTag(at::Tag::nondeterministic_bitwise) ? Repeatability::kNever : repeatability_of(name);
  traits.arithmetic = arithmetic_of(name);
  traits.is_sliceable = name == "_softmax_backward_data" && traits.written.empty();
  traits.has_unforeseeable_size = op.hasTag(at::Tag::dynamic_output_shape);
  traits.is_gather = is_one_of(name, {"embedding", "gather", "index", "index_select", "take"});
  traits.is_pointwise = op.hasTag(at::Tag::pointwise);
  traits.is_heavy = name.ends_with("mm") || mentions(name, {"conv", "attention"});
  traits.is_random = op.hasTag(at::Tag::nondeterministic_seeded) || traits.generator >= 0;
  traits.fills =
      is_one_of(name, {"copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_", "random_",
                       "exponential_", "cauchy_", "geometric_", "log_normal_"});
  return traits;
}

struct Description {
  OpTraits traits;
  c10::FunctionSchema schema;

  /// Ops other than torch's own can be unregistered, and a new one may then get the same handle.
  [[nodiscard]] bool is_of(const c10::OperatorHandle& op) const {
    return traits.is_aten || (schema == op.schema() && traits.is_composite == is_composite(op));
  }
};

}  // namespace

const OpTraits& traits_of(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<c10::OperatorHandle, const Description*> seen_here;
  const auto seen = seen_here.find(op);
  if (seen != seen_here.end() && seen->second->is_of(op)) return seen->second->traits;
  // Never destroyed: recipes refer to these from any thread, up to the exit.
  static auto* const all = new std::unordered_map<c10::OperatorHandle, const Description*>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Description*& known = (*all)[op];
  if (known == nullptr || !known->is_of(op)) known = new Description{describe(op), op.schema()};
  return (seen_here[op] = known)->traits;
}

bool is_repeatable(const OpTraits& traits, bool is_on_cpu, c10::ArrayRef<c10::IValue> arguments) {
  if (traits.repeatability == Repeatability::kAlways) return true;
  const at::Context& flags = at::globalContext();
  const bool is_deterministic =
      flags.deterministicAlgorithms() && !flags.deterministicAlgorithmsWarnOnly();
  switch (traits.repeatability) {
    case Repeatability::kIfDeterministic:
      return is_deterministic;
    case Repeatability::kOnCpuOrIfDeterministic:
      return is_on_cpu || is_deterministic;
    case Repeatability::kConvolution: {
      if (is_on_cpu) return true;
      // Benchmarks choose per thread, and a transposed convolution may use atomics.
      constexpr std::size_t kTransposed = 6;
      const bool is_forward = arguments.size() > kTransposed && arguments[kTransposed].isBool() &&
                              !arguments[kTransposed].toBool();
      return !flags.benchmarkCuDNN() &&
             (is_forward || is_deterministic || flags.deterministicCuDNN());
    }
    default:
      return false;
  }
}

}  // namespace ebbtide::torch_ext

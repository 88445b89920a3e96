#include "torch_ext/trace/module_tracer.h"

#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/predicate.hpp>
#include <stdexcept>
#include <string_view>
#include <unordered_set>

#include "runtime/support/scope_exit.h"
#include "torch_ext/api/named_weights.h"
#include "torch_ext/trace/meta_kernels.h"
#include "torch_ext/trace/meta_redirect.h"

namespace ebbtide::torch_ext {
namespace {

/// LibTorch's optimizers go weight by weight. Both counts are of tensors of a weight's size.
struct OptimizerNeeds {
  std::string_view name;
  std::int64_t states;
  std::int64_t temporaries;
};

constexpr std::array<OptimizerNeeds, 6> kOptimizers{{{"adam", 2, 2},
                                                     {"adamw", 2, 2},
                                                     {"sgd", 0, 0},
                                                     {"sgd-momentum", 1, 0},
                                                     {"rmsprop", 1, 1},
                                                     {"adagrad", 1, 1}}};

std::optional<Update> update_by(const std::string& optimizer, const NamedWeights& weights) {
  if (boost::iequals(optimizer, "none")) return std::nullopt;
  const auto* needs = std::ranges::find_if(kOptimizers, [&](const OptimizerNeeds& each) {
    return boost::iequals(each.name, optimizer);
  });
  if (needs == kOptimizers.end()) {
    std::string names;
    for (const OptimizerNeeds& each : kOptimizers) names.append(each.name).append(", ");
    throw std::invalid_argument("ebbtide: optimizer: expected " + names + "or none, not \"" +
                                optimizer + '"');
  }
  Update update;
  std::unordered_set<const void*> seen;
  for (const auto& [name, weight] : weights) {
    if (!weight.requires_grad() || !seen.insert(weight.unsafeGetTensorImpl()).second) continue;
    const auto bytes = static_cast<std::int64_t>(weight.nbytes());
    update.state_bytes += needs->states * bytes;
    update.temporary_bytes = std::max(update.temporary_bytes, needs->temporaries * bytes);
  }
  return update;
}

/// The tracer reads the CPU's autocast state, whichever device it stands for.
at::Tensor under_autocast(std::optional<c10::ScalarType> type,
                          const std::function<at::Tensor()>& forward) {
  if (!type) return forward();
  const runtime::ScopeExit restore([was_on = at::autocast::is_autocast_enabled(c10::kCPU),
                                    old_type = at::autocast::get_autocast_dtype(c10::kCPU)] {
    at::autocast::set_autocast_enabled(c10::kCPU, was_on);
    at::autocast::set_autocast_dtype(c10::kCPU, old_type);
  });
  at::autocast::set_autocast_enabled(c10::kCPU, true);
  at::autocast::set_autocast_dtype(c10::kCPU, *type);
  return forward();
}

void run_on_meta(Tracer& tracer, MetaTwins& twins, c10::ArrayRef<at::Tensor> weights,
                 const std::function<void()>& work) {
  MetaRedirect redirect(tracer, twins, weights);
  try {
    work();
  } catch (const c10::Error& error) {
    const auto says = [&](const char* words) { return boost::icontains(error.msg(), words); };
    TORCH_CHECK(!says("meta") && !says("not allocated") && !says("data-independent"),
                "ebbtide::trace: `", redirect.last_op_name(),
                "`, or the code after it, needs the contents of a tensor, or has no kernel for "
                "shapes alone. Save the graph of a real step instead, on any device and at a batch "
                "that fits: wrap the module, train two steps, and call ebbtide::save_graph.");
    throw;
  }
}

}  // namespace

ModuleTracer::ModuleTracer(const torch::nn::Module& module, const planner::Request& request,
                           const TraceOptions& options)
    : weights_(named_weights(module)),
      model_name_(module.name()),
      kind_(request.hardware ? request.hardware->kind : planner::DeviceKind::kCuda),
      is_before_ampere_(request.hardware && request.hardware->is_before_ampere()),
      autocast_(options.autocast) {
  if (autocast_ && autocast_ != c10::kHalf && autocast_ != c10::kBFloat16) {
    throw std::invalid_argument("ebbtide: autocast: expected torch::kHalf or torch::kBFloat16");
  }
  std::erase_if(weights_, [](const auto& named) { return !named.second.defined(); });
  update_ = update_by(options.optimizer, weights_);
  install_missing_meta_kernels();
}

ModuleTracer::Inputs ModuleTracer::make_on_meta(const std::function<Inputs()>& make) const {
  // Ops are redirected only inside a trace. This one is thrown away.
  const c10::InferenceMode as_in_training(false);
  Tracer tracer(kind_, {}, {});
  MetaTwins twins;
  Inputs inputs;
  run_on_meta(tracer, twins, {}, [&] { inputs = make(); });
  return inputs;
}

planner::Step ModuleTracer::trace_once(const Loss& loss, const Inputs& inputs,
                                       SplitSizes& splits) const {
  const c10::InferenceMode as_in_training(false);
  MetaTwins twins;
  NamedWeights named;
  StepTensors tensors;
  for (const auto& [name, weight] : weights_) {
    named.emplace_back(name, tensors.weights.emplace_back(twins.of(weight)));
  }
  for (const at::Tensor& input : inputs) {
    tensors.inputs.push_back(input.defined() ? twins.of(input) : input);
  }
  StepTensors defined = tensors;
  std::erase_if(defined.inputs, [](const at::Tensor& input) { return !input.defined(); });
  Tracer tracer(kind_, std::move(defined), splits);
  if (is_before_ampere_) tracer.use_kernels_before_ampere();
  run_on_meta(tracer, twins, tensors.weights, [&] {
    const at::Tensor result = under_autocast(autocast_, [&] { return loss(tensors.inputs); });
    if (!result.defined() || result.numel() != 1) {
      throw std::invalid_argument("ebbtide::trace: the loss must be one number");
    }
    // Backward through a real graph would give the weights gradients.
    if (!result.requires_grad() || twins.needs_twin(result)) {
      throw std::invalid_argument(
          "ebbtide::trace: the loss must be computed in the call, from something that trains");
    }
    result.backward();
  });
  planner::Step step = tracer.finish(named);
  splits = tracer.splits();
  return step;
}

planner::Step ModuleTracer::trace(const Loss& loss, const Inputs& inputs) const {
  SplitSizes splits;
  planner::Step step = trace_once(loss, inputs, splits);
  if (!splits.empty()) {
    step.in_pieces = std::make_shared<planner::Step>(trace_once(loss, inputs, splits));
  }
  step.model = model_name_;
  if (update_) add_update(step, *update_);
  return step;
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/support/torch_internals.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

namespace ebbtide::torch_ext {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

/// The keys that say nothing about what kind of tensor carries them.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): these are only bit operations.
const DispatchKeySet kIncidentalKeys =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
    DispatchKeySet({DispatchKey::Conjugate, DispatchKey::Negative});

struct NodeInsides : torch::autograd::Node {
  /// Some other node has an edge to it.
  static bool has_parent(const Node& node) { return node.*(&NodeInsides::has_parent_); }
};

}  // namespace

BareDispatch::BareDispatch() : BareDispatch(c10::autocast_dispatch_keyset) {}

BareDispatch::BareDispatch(DispatchKeySet excluded)
    : keys_(c10::default_included_set,
            excluded | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                DispatchKeySet({kCaptureKey, DispatchKey::Python, DispatchKey::PythonTLSSnapshot})),
      autograd_state_(c10::AutogradState::get_tls_state()) {
  // Gradients are on, as they are for most ops of a step: some kernels choose their path by that.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  state.set_inference_mode(false);
  state.set_grad_mode(true);
}

BareDispatch::~BareDispatch() {
  c10::AutogradState::set_tls_state(autograd_state_);
}

bool is_plain(const at::Tensor& tensor) {
  const DispatchKeySet kind = tensor.key_set() - kIncidentalKeys;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return kind.highestFunctionalityKey() == DispatchKey::Dense && impl.has_storage() &&
         !impl.has_symbolic_sizes_strides();
}

bool is_plain_dispatch(DispatchKeySet keys) {
  const DispatchKeySet rest = keys - kIncidentalKeys - DispatchKeySet(DispatchKey::BackendSelect);
  return rest.highestFunctionalityKey() <= DispatchKey::Dense;
}

bool is_under_dispatch_mode() {
  return c10::impl::dispatch_mode_enabled();
}

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool is_compiling() {
  return at::SavedTensorDefaultHooks::get_tls_state().is_tracing;
}

bool is_in_optimized_torchscript() {
  return torch::jit::getGraphExecutorOptimize() && !torch::jit::currentCallstack().empty();
}

std::size_t owner_count(const c10::StorageImpl& storage, std::size_t reference_count) {
  return reference_count == 2 && storage.pyobj_slot()->has_unique_reference() ? 1 : reference_count;
}

bool is_accelerator_in_use() {
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator(false);
  return type && c10::getDeviceAllocator(*type)->initialized();
}

std::int64_t cublas_workspace_bytes() {
  // Linking these would tie a build to torch's CUDA libraries.
  using ReadBytes = std::size_t (*)();
  const auto find = [](const char* symbol) {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library == nullptr ? nullptr : reinterpret_cast<ReadBytes>(dlsym(library, symbol));
  };
  static const std::array readers{find("_ZN2at4cuda22getChosenWorkspaceSizeEv"),
                                  find("_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv")};
  std::size_t bytes = 0;
  for (const ReadBytes read : readers) bytes += read == nullptr ? 0 : read();
  return static_cast<std::int64_t>(bytes);
}

int backward_id() {
  return torch::autograd::get_current_graph_task_id();
}

void run_at_end_of_backward(std::function<void()> work) {
  using torch::autograd::Engine;
  // A callback that another one queues runs after all that were queued during backward.
  Engine::get_default_engine().queue_callback(
      [work = std::move(work)] { Engine::get_default_engine().queue_callback(work); });
}

bool backward_keeps_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

bool is_accumulating_gradient() {
  return dynamic_cast<torch::autograd::AccumulateGrad*>(
             torch::autograd::get_current_node().get()) != nullptr;
}

at::Tensor accumulating_weight() {
  const auto node = torch::autograd::get_current_node();
  const auto* accumulation = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get());
  return accumulation == nullptr ? at::Tensor() : accumulation->variable;
}

bool is_in_function_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_grad_mode() && !state.get_inference_mode();
}

bool is_in_reentrant_checkpoint() {
  const auto node = torch::autograd::get_current_node();
  return node && node->name() == "CheckpointFunctionBackward";
}

std::uint64_t this_thread_id() {
  return at::RecordFunction::currentThreadId();
}

std::optional<std::uint64_t> forward_thread_id() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(node->thread_id()) : std::nullopt;
}

bool is_output_of_saving_node(const at::Tensor& tensor) {
  const auto& node = tensor.grad_fn();
  // The saving node has an edge to each input that it differentiates by.
  if (!node || NodeInsides::has_parent(*node)) return false;
  if (node->sequence_nr() + 1 == at::sequence_number::peek()) return true;
  // Nodes are made after the saving one for inputs that are views of a base changed in place, and
  // inside a custom Function. Unlike those of torch's own nodes, its name ends in no digit.
  const auto is_newer = [&](const torch::autograd::Edge& edge) {
    return edge.function && edge.function->num_outputs() > 0 &&
           edge.function->sequence_nr() > node->sequence_nr();
  };
  const std::string name = node->name();
  return std::ranges::any_of(node->next_edges(), is_newer) ||
         (!name.empty() && std::isdigit(static_cast<unsigned char>(name.back())) == 0);
}

}  // namespace ebbtide::torch_ext

// What leans on torch's internals or differs between its releases, apart from save_interception.h.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <functional>
#include <optional>

namespace ebbtide::torch_ext {

/// Above autocast and autograd, and unused by torch itself.
inline constexpr c10::DispatchKey kCaptureKey = c10::DispatchKey::DeferredInit;

inline void set_capturing(bool on) {
  c10::impl::tls_set_dispatch_key_included(kCaptureKey, on);
}

/// For a scope, ops reach their backend kernels with nothing of the caller's in between: no
/// capture, autograd, autocast, inference mode or Python mode.
class BareDispatch {
 public:
  BareDispatch();
  /// Autocast and the like as they were for an op that is being replayed.
  explicit BareDispatch(c10::DispatchKeySet excluded);
  BareDispatch(const BareDispatch&) = delete;
  BareDispatch& operator=(const BareDispatch&) = delete;
  ~BareDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutogradState autograd_state_;
};

/// Dense, strided and no subclass, with a storage of its own kind. It may be empty.
bool is_plain(const at::Tensor& tensor);
/// No mode or transform is active that could change what an op does or returns.
bool is_plain_dispatch(c10::DispatchKeySet keys);
/// A Python mode sees each op. It may count them, as selective checkpointing does.
bool is_under_dispatch_mode();

/// The user has set hooks for saved tensors, as torch.utils.checkpoint does.
bool has_saved_tensor_hooks();

/// Dynamo is running ops in order to compile them.
bool is_compiling();
/// TorchScript's executor is running, and may have joined ops into one autograd node.
bool is_in_optimized_torchscript();

/// The references that keep a storage alive, not counting a Python object that only it keeps alive.
std::size_t owner_count(const c10::StorageImpl& storage, std::size_t reference_count);

template <typename EventFlag>
constexpr EventFlag timing_flag() {
  if constexpr (requires { EventFlag::TIMING; }) {
    return EventFlag::TIMING;
  } else {
    return EventFlag::BACKEND_DEFAULT;
  }
}

/// False also where torch is too old to say.
template <typename Stream>
bool is_known_to_capture(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return false;
}

/// Some accelerator has been used, so there may be tensors on it.
bool is_accelerator_in_use();
/// The workspaces that torch gives cuBLAS and cuBLASLt on the current device, together; 0 if torch
/// has no CUDA.
std::int64_t cublas_workspace_bytes();

/// Stands for the backward that this thread is in; -1 outside any.
int backward_id();
inline bool is_in_backward() {
  return backward_id() != -1;
}
/// Call it in backward. The work runs after that of DDP and the like, and what it throws comes out
/// of backward.
void run_at_end_of_backward(std::function<void()> work);
bool backward_keeps_graph();
/// Backward is adding to a weight's `grad`, or running the hooks that follow.
bool is_accumulating_gradient();
/// That weight; undefined if it is not.
at::Tensor accumulating_weight();
/// The thread is in the forward of one of Python's custom Functions, which turns both kinds of
/// gradients off.
bool is_in_function_forward();
/// Backward is at a region of `torch.utils.checkpoint` with `use_reentrant=True`.
bool is_in_reentrant_checkpoint();
/// Numbers threads as autograd does.
std::uint64_t this_thread_id();
/// The thread that ran the forward of the node that backward is now running.
std::optional<std::uint64_t> forward_thread_id();
/// Of a tensor that is being saved: it is an output of the node that saves it, so autograd would
/// save a detached alias of it.
bool is_output_of_saving_node(const at::Tensor& tensor);

}  // namespace ebbtide::torch_ext

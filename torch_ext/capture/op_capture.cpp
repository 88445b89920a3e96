#include "torch_ext/capture/op_capture.h"

#include <torch/library.h>

#include <algorithm>
#include <optional>

#include "torch_ext/api/runtime_core.h"
#include "torch_ext/capture/captured_op.h"
#include "torch_ext/capture/saved_tensor.h"
#include "torch_ext/ops/marks.h"
#include "torch_ext/step/thread_state.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/torch_internals.h"
#include "torch_ext/trace/tracer.h"

namespace ebbtide::torch_ext {
namespace {

using Role = OpTraits::Role;

constexpr c10::DispatchKeySet kKeysBelow(c10::DispatchKeySet::FULL_AFTER, kCaptureKey);

/// The op will come back through the dispatcher: cast by autocast, or as the ops it is made of.
bool dispatches_again(const c10::OperatorHandle& op, const OpTraits& traits,
                      c10::DispatchKeySet keys) {
  if (keys.has_any(c10::autocast_dispatch_keyset)) return true;
  if (!traits.is_composite) return false;
  const c10::DispatchKey backend = c10::highestPriorityBackendTypeId(keys);
  return backend == c10::DispatchKey::Undefined || !op.hasKernelForDispatchKey(backend);
}

/// Calls `work(engine, value)`, locked, if the session knows the tensor's storage.
template <typename Work>
void with_value(Session& session, const at::Tensor& tensor, const Work& work) {
  if (!session.holdings().manages(tensor)) return;
  const Session::Lock lock(session);
  runtime::Value* value = session.engine().residency().find(identity_of(tensor));
  try {
    if (value != nullptr) work(session.engine(), *value);
  } catch (const runtime::OverBudget& cause) {
    session.fail(cause, "keeping the old contents of a tensor that is about to change");
  }
}

void run_compute(ThreadState& thread, ThreadState::Sessions& sessions,
                 const c10::OperatorHandle& op, const OpTraits& traits, c10::DispatchKeySet keys,
                 torch::jit::Stack& stack) {
  const OpTensors tensors(traits, torch::jit::last(stack, op.schema().arguments().size()));
  if (thread.scope != nullptr && thread.scope->is_pending()) {
    thread.scope->open_for(tensors.all);
    sessions = thread.settle();
  }
  const bool is_recorded = !sessions.empty() && sessions.back()->is_in_step() &&
                           CapturedOp::concerns(*sessions.back(), op, traits, keys, tensors, stack);
  for (const auto& session : sessions) {
    if (!host_language().reports_optimizers) {
      const Session::Lock lock(*session);
      session->find_state(tensors.all, tensors.written);
    }
    if (is_recorded && session == sessions.back()) break;
    // Between steps, values are left only for the sake of saves.
    if (!session->is_in_step() && !session->has_saves()) continue;
    for (const at::Tensor& target : tensors.written) {
      with_value(*session, target, [](auto& engine, auto& value) { engine.before_write(value); });
    }
  }
  if (is_recorded) {
    CapturedOp(sessions.back(), op, traits, keys, tensors).run(stack);
  } else {
    op.redispatchBoxed(keys, &stack);
  }
}

void capture(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kKeysBelow;
  ThreadState* thread = ThreadState::find();
  ThreadState::Sessions sessions = thread != nullptr ? thread->settle() : ThreadState::Sessions();
  if (thread == nullptr ||
      (thread->scope == nullptr && std::ranges::none_of(sessions, &Session::wants_ops))) {
    // Backward cannot change its caller's key set, so the key goes off here, at the next op.
    if (!is_in_backward()) set_capturing(false);
    return op.redispatchBoxed(keys, stack);
  }
  if (is_compiling()) return op.redispatchBoxed(keys, stack);

  std::unique_ptr<OpTraits> scratch;
  const OpTraits& traits = traits_of(op, scratch);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  std::optional<MarkScope> marked;
  if (const Mark mark = mark_of_op(traits.name); mark != Mark::kNone) marked.emplace(mark);
  if (Tracer* tracer = Tracer::current(); tracer != nullptr && tracer->run_in_its_place(op, *stack))
    return;
  if (traits.role != Role::kRebind && dispatches_again(op, traits, keys)) {
    return op.redispatchBoxed(keys, stack);
  }

  const c10::impl::ExcludeDispatchKeyGuard is_leaf(kCaptureKey);
  if (traits.role == Role::kCompute) {
    return run_compute(*thread, sessions, op, traits, keys, *stack);
  }
  if (traits.role == Role::kInert) return op.redispatchBoxed(keys, stack);
  const at::Tensor self = arguments[0].toTensor();
  for (const auto& session : sessions) {
    if (traits.role == Role::kRebind) {
      const Session::Lock lock(*session);
      rebind_saves(*session, self, arguments[1].toTensor());
    } else if (traits.role == Role::kLift) {
      // Charged now, so that its first read does not take it for memory that was there all along.
      const Session::Lock lock(*session);
      if (session->is_in_step() && session->holdings().manages(self))
        session->device().charge(self.storage());
    } else if (traits.role == Role::kDetach && self.is_cpu() && !is_in_backward()) {
      with_value(*session, self, [](auto& engine, auto& value) { engine.before_export(value); });
    }
  }
  op.redispatchBoxed(keys, stack);
  if (traits.role != Role::kReshapesInPlace) return;
  for (const auto& session : sessions) {
    with_value(*session, self, [](auto&, auto& value) { value.buffer->forget_writes(); });
  }
}

}  // namespace

void install_op_capture() {
  // Never destroyed: a thread may still have the key on while the process exits.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "_", kCaptureKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&capture>());
  // Half of all calls only make a view. These are spared the boxing.
  static auto* const views =
      new torch::Library(torch::Library::IMPL, "aten", kCaptureKey, __FILE__, __LINE__);
  for (const char* name :
       {"_reshape_alias", "_unsafe_view", "alias", "as_strided", "expand", "permute", "select.int",
        "slice.Tensor", "split.Tensor", "squeeze.dim", "t", "transpose.int", "unsqueeze", "view"}) {
    views->impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace ebbtide::torch_ext

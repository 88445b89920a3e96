#include "torch_ext/capture/paged_op.h"

#include <algorithm>

#include "runtime/support/scope_exit.h"
#include "torch_ext/capture/captured_op.h"
#include "torch_ext/capture/retried_saves.h"
#include "torch_ext/capture/update_queue.h"
#include "torch_ext/ops/op_work.h"

namespace ebbtide::torch_ext {

bool PagedOp::concerns(Session& session, const Invocation& call, const OpTensors& tensors) {
  return session.state().wants_ops() && CapturedOp::concerns(session, call, tensors);
}

bool PagedOp::run_if_divided(Capture capture) {
  const auto needs_gradient = [](const at::Tensor& tensor) { return tensor.requires_grad(); };
  if (!call_.traits.is_list_op || ListCall::is_running_part() ||
      (c10::GradMode::is_enabled() && std::ranges::any_of(tensors_.all, needs_gradient))) {
    return false;
  }
  ListCall list(call_);
  if (!list.is_divisible()) return false;
  UpdateQueue* queue = UpdateQueue::current();
  std::int64_t bucket_bytes = 0;
  {
    const Session::Lock lock(*session_);
    if (session_->is_outside_graph()) state_.start_if_short_of(list.result_bytes());
    const auto is_state = [&](const at::Tensor& tensor) {
      return state_.pager().has(identity_of(tensor)) || absence_of(tensor.storage()) != nullptr;
    };
    if (!state_.is_on() || std::ranges::none_of(tensors_.all, is_state)) return false;
    // The last bucket may not have left yet when the next one is needed.
    bucket_bytes = state_.pager().pipeline().depth_bytes / 2;
  }
  if (queue != nullptr && session_->is_outside_graph() && list.has_foreseeable_results()) {
    queue->add(session_, call_, tensors_, std::move(list), bucket_bytes);
    return true;
  }
  if (queue != nullptr) queue->run_if_needed_by(tensors_);
  call_.return_instead(list.run_in_buckets(bucket_bytes, capture));
  return true;
}

bool PagedOp::is_on_whole_lists() const {
  return call_.traits.is_list_op && !ListCall::is_running_part();
}

void PagedOp::fetch(StatePager::Lease& lease) {
  const OpTraits& traits = call_.traits;
  // Picking rows reads little of a table. A list that could not be divided may be all the state.
  if (!is_on_whole_lists()) {
    session_->within_budget(
        0, [&] { return "fetching the weights or gradients for " + traits.name; },
        [&] { lease.fetch(traits.is_gather || traits.ignores_contents_of_self ? 1 : 0, 0); });
  }
  lease.order_streams();
  for (const at::Tensor& target : tensors_.written) lease.before_write(target);
  for (const at::Tensor& tensor : tensors_.all) {
    // A custom op's schema may not own up to what it writes.
    if (!traits.is_aten && session_->is_updating()) lease.before_write(tensor);
    // Another process, or a copy on write, will use its pointer.
    if ((traits.is_collective || traits.is_lazy_clone) && is_plain(tensor)) {
      state_.pager().remove(identity_of(tensor));
    }
  }
}

void PagedOp::run(c10::function_ref<void()> inner, bool is_newest) {
  const Session::Lock lock(*session_);
  const at::Tensor accumulated = is_in_backward() ? accumulating_weight() : at::Tensor();
  const bool is_outside_graph = session_->is_outside_graph();
  StatePager::Lease lease(state_.pager(), tensors_.all);
  // On the CPU, the program's other work is none of the budget's business.
  const bool is_ours = is_newest || !lease.is_empty() || session_->is_updating();
  if (!session_->is_in_step() && !session_->device().is_accelerator() &&
      (!is_ours || (lease.is_empty() && c10::GradMode::is_enabled()))) {
    return inner();
  }
  const runtime::ScopeExit restore(
      [&, outer = session_->set_is_in_free_op(!session_->is_in_step())] {
        session_->set_is_in_free_op(outer);
      });
  // An op that only allocates may serve a kernel that has its pointers already.
  if (!accumulated.defined() && call_.traits.arithmetic != OpTraits::Arithmetic::kNothing) {
    state_.before_op();
  }
  if (!lease.is_empty()) fetch(lease);
  // What a tensor subclass wraps may be state, and is written unseen.
  if (state_.is_on() && !std::ranges::all_of(tensors_.written, is_plain)) {
    state_.pager().expect_raw_writes();
  }
  session_->is_in_step() ? inner() : run_outside_step(inner);
  if (accumulated.defined()) state_.note_accumulation(accumulated);
  if (is_ours && is_outside_graph && !call_.traits.is_collective) note_results();
}

void PagedOp::run_outside_step(c10::function_ref<void()> inner) {
  const OpTraits& traits = call_.traits;
  ManagedDevice& device = session_->device();
  if (device.is_accelerator()) {
    OpExpectation room;
    if (traits.is_list_op) {
      room.likely_bytes = room.certain_bytes = ListCall(call_).result_bytes();
    } else {
      room = device.expect_op({call_.op, traits, call_.arguments, {}, false, nullptr});
    }
    session_->engine().make_room_for_state(room.certain_bytes, room.likely_bytes);
    if (traits.is_aten && tensors_.written.empty() && !traits.is_random &&
        !is_under_dispatch_mode()) {
      RetriedSaves saves;
      device.run_with_retries(traits, room.likely_bytes, [&] {
        saves.begin_attempt();
        inner();
      });
    } else {
      if (room.likely_bytes > 0 && session_->engine().has_room(room.likely_bytes)) {
        device.try_to_cache(room.likely_bytes);
      }
      inner();
    }
  } else {
    inner();
  }
  if (state_.is_on() && !session_->is_updating() &&
      device.allocated_bytes() > session_->budget_bytes()) {
    state_.warn_of_overshoot();
  }
}

void PagedOp::note_results() {
  const bool is_in_update = session_->is_updating();
  // Outside an update, an activation may have a weight's size by chance. State is made from state.
  const auto is_activation = [&](const at::Tensor& tensor) {
    return state_.is_worth_moving(tensor) && !state_.pager().has(identity_of(tensor));
  };
  const bool reads_activation = state_.is_on() && tensors_.written.empty() &&
                                std::ranges::any_of(tensors_.all, is_activation);
  if (!is_in_update && (call_.traits.is_heavy || call_.traits.is_gather || reads_activation))
    return;
  for (const at::Tensor& target : tensors_.written) state_.note_tensor(target, false);
  for (const c10::IValue& result : call_.results) {
    for_each_tensor(
        result, [&](const at::Tensor& tensor, int) { state_.note_tensor(tensor, is_in_update); });
  }
}

}  // namespace ebbtide::torch_ext

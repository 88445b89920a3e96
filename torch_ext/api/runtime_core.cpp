#include "torch_ext/api/runtime_core.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "torch_ext/capture/absent_tensors.h"
#include "torch_ext/capture/allocation_capture.h"
#include "torch_ext/capture/capture_kernels.h"
#include "torch_ext/capture/op_capture.h"
#include "torch_ext/capture/saved_tensor.h"
#include "torch_ext/capture/update_queue.h"
#include "torch_ext/device/allocator_rules.h"
#include "torch_ext/step/thread_state.h"
#include "torch_ext/support/graph_mode.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {

void RuntimeCore::install_capture() {
  static std::once_flag once;
  std::call_once(once, [] {
    install_capture_kernels();
    install_saved_tensor_hooks();
  });
}

RuntimeCore::RuntimeCore(Settings settings)
    : settings_(std::move(settings)), wrapped_(WrappedModels::count) {}

RuntimeCore::~RuntimeCore() {
  if (session_) session_->abandon();
}

std::shared_ptr<Session> RuntimeCore::session_on(c10::Device device) {
  // Making a session may call into Python.
  lock_without_deadlock(mutex_);
  const std::lock_guard lock(mutex_, std::adopt_lock);
  if (session_ && !session_->is_inherited()) {
    if (session_->device().torch_device() == device) return session_;
    const Session::Lock session_lock(*session_);
    session_->close();
    session_->state().retire(false);
    earlier_plans_made_ += session_->engine().stats().plans_made;
  }
  if (device.is_cpu()) install_allocation_capture();
  session_ = Session::make(settings_, device, [](std::int64_t bytes) {
    ThreadState* thread = ThreadState::find();
    return thread != nullptr && thread->evict_for(Session::Lock::innermost(), bytes);
  });
  return session_;
}

std::shared_ptr<Session> RuntimeCore::settled_session() {
  lock_without_deadlock(mutex_);
  std::unique_lock lock(mutex_, std::adopt_lock);
  std::shared_ptr<Session> session = session_;
  lock.unlock();
  if (!session || session->is_inherited()) return nullptr;
  session->settle();
  return session;
}

Stats RuntimeCore::stats() {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return {};
  const Session::Lock lock(*session);
  Stats stats = session->stats();
  stats.plans_made += earlier_plans_made_;
  return stats;
}

planner::Step RuntimeCore::last_step(const NamedWeights& weights) {
  const std::shared_ptr<Session> session = settled_session();
  TORCH_CHECK(!is_disabled(), "ebbtide: there is no graph, because EBBTIDE_DISABLE is set");
  TORCH_CHECK(session, kNoGraphYet);
  const Session::Lock lock(*session);
  return session->last_step(modules_of(weights));
}

void RuntimeCore::check_device(c10::ArrayRef<at::Tensor> weights) const {
  if (is_disabled()) return;
  refuse_uncounted_allocator(weights);
  if (weights.empty() || !std::ranges::all_of(weights, &at::Tensor::is_cpu)) return;
  install_allocation_capture();
  set_account_between_steps(settings_.cpu_account);
}

void RuntimeCore::expect_parts() {
  if (is_disabled()) return;
  install_capture();
  wrapped_.set(true);
  ++WrappedModels::version;
  WrappedModels::awaits_first_op = WrappedModels::has_newcomer = true;
  set_capturing(true);
}

void RuntimeCore::note_call_without_graph() {
  note_grad_mode();
  WrappedModels::awaits_first_op = false;
  const std::shared_ptr<Session> session = settled_session();
  if (!session || !session->is_in_step() || is_in_backward() || is_in_function_forward()) return;
  const Session::Lock lock(*session);
  session->close_if_backward_has_run();
}

void RuntimeCore::close() {
  if (const std::shared_ptr<Session> session = settled_session()) {
    const Session::Lock lock(*session);
    session->close();
  }
}

void RuntimeCore::retire(bool restores) {
  wrapped_.set(false);
  if (const std::shared_ptr<Session> session = settled_session()) {
    const Session::Lock lock(*session);
    session->close();
    session->forget_parts();
    session->state().retire(restores);
  }
}

void RuntimeCore::begin_loading(c10::Device device, c10::ArrayRef<at::Tensor> weights) {
  if (is_disabled() || device.is_cpu() || device.is_meta()) return;
  install_capture();
  // This starts the device, and fills in its index.
  const at::Tensor first = at::empty({1}, at::TensorOptions(device));
  refuse_uncounted_allocator(first);
  const std::shared_ptr<Session> session = session_on(first.device());
  const Session::Lock lock(*session);
  session->begin_loading(weights);
  ThreadState::find_or_make().make_current(session);
  set_capturing(true);
}

void RuntimeCore::end_loading(c10::ArrayRef<at::Tensor> weights) {
  if (const std::shared_ptr<Session> session = settled_session()) {
    const Session::Lock lock(*session);
    session->state().end_loading(weights);
  }
}

void RuntimeCore::expect_optimizer_state(c10::ArrayRef<at::Tensor> weights, std::int64_t bytes) {
  const auto on_card = std::ranges::find_if_not(weights, &at::Tensor::is_cpu);
  if (on_card == weights.end() || !may_move_state_of(weights)) return;
  install_capture();
  const std::shared_ptr<Session> session = session_on(on_card->device());
  const Session::Lock lock(*session);
  session->close();
  session->state().expect_optimizer_state(weights, bytes);
  ThreadState::find_or_make().make_current(session);
  set_capturing(true);
}

bool RuntimeCore::has_weight_among(c10::ArrayRef<at::Tensor> weights) {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return false;
  const Session::Lock lock(*session);
  return std::ranges::any_of(
      weights, [&](const at::Tensor& weight) { return session->holdings().has(weight); });
}

void RuntimeCore::drop_weak_references(c10::ArrayRef<at::Tensor> tensors) {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return;
  const Session::Lock lock(*session);
  for (const at::Tensor& tensor : tensors) {
    session->holdings().drop_weak_reference(tensor);
    session->held_tensors().drop_weak_reference(tensor);
    if (is_plain(tensor)) session->state().pager().drop_weak_reference(tensor);
  }
}

bool RuntimeCore::may_move_state_of(c10::ArrayRef<at::Tensor> weights) {
  if (is_disabled() || weights.empty() || !settings_.offload_state) return false;
  const auto elsewhere = std::ranges::find_if_not(weights, &at::Tensor::is_cpu);
  const c10::Device device = elsewhere == weights.end() ? c10::kCPU : elsewhere->device();
  const ThreadState* thread = ThreadState::find();
  if (device.is_meta() || (thread != nullptr && thread->scope != nullptr)) return false;
  refuse_graph_capture(device);
  const std::shared_ptr<Session> session = session_on(device);
  const Session::Lock lock(*session);
  return session->state().may_be_needed_for(weights);
}

bool RuntimeCore::begin_update(c10::ArrayRef<at::Tensor> parameters, bool is_made_of_ops) {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return false;
  UpdateQueue::close();
  const Session::Lock lock(*session);
  const auto is_ours = [&](const at::Tensor& parameter) {
    return session->holdings().has(parameter);
  };
  if (std::ranges::none_of(parameters, is_ours)) return false;
  if (!is_in_backward() && Absence::is_any_alive()) settle_absent_tensors(session);
  session->begin_update(is_made_of_ops);
  // Some optimizers write through pointers, so the update itself is taken for the write.
  const c10::NoGradGuard as_the_optimizer;
  for (const at::Tensor& parameter : parameters) {
    runtime::Engine& engine = session->engine();
    runtime::Value* value = is_ours(parameter) ? engine.find(identity_of(parameter)) : nullptr;
    if (value != nullptr) engine.before_write(*value);
  }
  ThreadState::find_or_make().make_current(session);
  if (session->state().wants_ops()) {
    set_capturing(true);
    if (is_made_of_ops && !is_in_backward()) UpdateQueue::open(&capture);
  }
  return true;
}

void RuntimeCore::end_update(const OptimizerState& state) {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return;
  UpdateQueue::close();
  const Session::Lock lock(*session);
  for (const auto& entry : state.by_weight) {
    const auto storage = entry.second.lock();
    if (storage && storage->device() == session->device().torch_device()) {
      session->holdings().add_state(entry.second);
      if (is_in_backward()) session->state().add_optimizer_state(c10::Storage(storage));
    }
  }
  session->end_update();
}

}  // namespace ebbtide::torch_ext

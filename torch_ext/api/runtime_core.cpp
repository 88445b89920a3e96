#include "torch_ext/api/runtime_core.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "torch_ext/capture/captured_op.h"
#include "torch_ext/capture/op_capture.h"
#include "torch_ext/capture/saved_tensor.h"
#include "torch_ext/device/cpu_ledger.h"
#include "torch_ext/step/thread_state.h"
#include "torch_ext/support/fork_count.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

/// Calls `work(session)`, locked, if this thread's CPU allocations are charged to a session.
template <typename Work>
auto with_charged_session(const Work& work) -> decltype(work(std::declval<Session&>())) {
  const auto charges = [](const Session& session) {
    return session.device().torch_device().is_cpu() && session.counts_allocations();
  };
  if (Session* locked = Session::Lock::innermost()) {
    if (!charges(*locked)) return {};
    try {
      return work(*locked);
    } catch (const runtime::OverBudget& cause) {
      CapturedOp::fail_if_foreign(cause);
      throw;
    }
  }
  ThreadState* thread = ThreadState::find();
  if (thread == nullptr || is_compiling()) return {};
  const ThreadState::Sessions sessions = thread->settle();
  if (sessions.empty() || !charges(*sessions.back())) return {};
  const Session::Lock lock(*sessions.back());
  try {
    return work(*sessions.back());
  } catch (const runtime::OverBudget& cause) {
    sessions.back()->fail(cause, "an allocation outside any op");
  }
}

void observe_cpu_allocations() {
  install_cpu_ledger({
      .before =
          [](std::int64_t bytes) {
            return with_charged_session([&](Session& session) {
              session.engine().before_allocation(bytes);
              return session.device().account();
            });
          },
      .after_failure =
          [](std::int64_t bytes) {
            return with_charged_session(
                [&](Session& session) { return session.engine().shed(bytes); });
          },
  });
}

}  // namespace

HostLanguage& host_language() {
  static HostLanguage language;
  return language;
}

std::shared_ptr<Session> RuntimeCore::session_on(c10::Device device) {
  const std::lock_guard lock(mutex_);
  if (session_ && !session_->is_inherited()) {
    if (session_->device().torch_device() == device) return session_;
    const Session::Lock session_lock(*session_);
    session_->close();
    earlier_plans_made_ += session_->engine().stats().plans_made;
  }
  if (device.is_cpu()) observe_cpu_allocations();
  session_ = Session::make(settings_, device, [](std::int64_t bytes) {
    ThreadState* thread = ThreadState::find();
    return thread != nullptr && thread->shed_for(Session::Lock::innermost(), bytes);
  });
  return session_;
}

std::shared_ptr<Session> RuntimeCore::settled_session() {
  std::unique_lock lock(mutex_);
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

void RuntimeCore::close() {
  if (const std::shared_ptr<Session> session = settled_session()) {
    const Session::Lock lock(*session);
    session->close();
  }
}

bool RuntimeCore::begin_update(c10::ArrayRef<at::Tensor> parameters) {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return false;
  const Session::Lock lock(*session);
  const Holdings& holdings = session->holdings();
  const auto is_ours = [&](const at::Tensor& parameter) {
    return holdings.manages(parameter) && holdings.is_weight(identity_of(parameter));
  };
  if (std::ranges::none_of(parameters, is_ours)) return false;
  session->begin_update();
  // Some optimizers write through pointers, so the update itself is taken for the write.
  const c10::NoGradGuard as_the_optimizer;
  for (const at::Tensor& parameter : parameters) {
    runtime::Engine& engine = session->engine();
    runtime::Value* value =
        is_ours(parameter) ? engine.residency().find(identity_of(parameter)) : nullptr;
    if (value != nullptr) engine.before_write(*value);
  }
  ThreadState::find_or_make().make_current(session);
  return true;
}

void RuntimeCore::end_update(const OptimizerState& state) {
  const std::shared_ptr<Session> session = settled_session();
  if (!session) return;
  const Session::Lock lock(*session);
  for (const auto& entry : state.by_weight) {
    const auto storage = entry.second.lock();
    if (storage && storage->device() == session->device().torch_device()) {
      session->holdings().add_state(entry.second);
    }
  }
  session->end_update();
}

Scope::Scope(std::shared_ptr<RuntimeCore> core, StepTensors tensors, bool is_explicit)
    : core_(std::move(core)),
      tensors_(std::move(tensors)),
      is_explicit_(is_explicit),
      thread_(&ThreadState::find_or_make()),
      fork_count_(fork_count()) {
  if (core_->is_disabled()) return;
  static std::once_flag once;
  std::call_once(once, [] {
    install_op_capture();
    install_saved_tensor_hooks();
  });
  set_capturing(true);
  Scope* outer = thread_->scope;
  if (outer == nullptr) {
    thread_->scope = this;
    return;
  }
  if (outer->is_pending()) {
    auto& weights = outer->tensors_.weights;
    weights.insert(weights.end(), tensors_.weights.begin(), tensors_.weights.end());
  } else {
    const Session::Lock lock(*outer->session_);
    outer->session_->add_weights(tensors_.weights);
  }
  tensors_ = {};
}

Scope::~Scope() {
  if (fork_count_ != fork_count()) return;
  if (thread_->scope == this) thread_->scope = nullptr;
  if (!session_) return;
  const Session::Lock lock(*session_);
  session_->leave_scope(has_failed_);
}

std::optional<c10::Device> Scope::choose_device(c10::ArrayRef<at::Tensor> tensors) const {
  if (core_->is_tracing()) return c10::kMeta;
  using Tensors = c10::ArrayRef<at::Tensor>;
  for (const Tensors some : {Tensors(tensors_.weights), Tensors(tensors_.inputs), tensors}) {
    for (const at::Tensor& tensor : some) {
      if (tensor.defined() && !tensor.is_cpu() && !tensor.is_meta()) return tensor.device();
    }
  }
  const auto is_trained = [](const at::Tensor& t) { return t.defined() && t.requires_grad(); };
  if (!tensors_.weights.empty() || std::ranges::any_of(tensors, is_trained) ||
      !is_accelerator_in_use()) {
    return c10::kCPU;
  }
  return std::nullopt;
}

void Scope::open_for(c10::ArrayRef<at::Tensor> tensors) {
  const std::optional<c10::Device> device = choose_device(tensors);
  if (!device) return;
  refuse_graph_capture(*device);
  const std::shared_ptr<Session> session = core_->session_on(*device);
  const Session::Lock lock(*session);
  session->enter_scope(std::exchange(tensors_, {}), is_explicit_);
  session_ = session;
  thread_->make_current(session);
}

}  // namespace ebbtide::torch_ext

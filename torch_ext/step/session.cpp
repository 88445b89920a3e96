#include "torch_ext/step/session.h"

#include <c10/core/GradMode.h>
#include <ebbtide/bytes.h>

#include <utility>

#include "planner/report/plan_line.h"
#include "runtime/transfer/host_memory.h"
#include "torch_ext/device/profiled_transfer.h"
#include "torch_ext/ops/op_work.h"
#include "torch_ext/step/budget_message.h"
#include "torch_ext/support/fork_count.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

// On the CPU a tensor is charged only once the step reads it. Until the first backward shows how
// much that is, this share of the budget stays free: for labels, or for whole models.
constexpr std::int64_t kUnknownInputsPerBudget = 8;
constexpr std::int64_t kUnknownModelsPerBudget = 2;

thread_local Session* innermost_locked = nullptr;

void warn(const std::string& message) {
  TORCH_WARN("ebbtide: ", message);
}

void log_plan(const planner::Problem& problem, const planner::Plan& plan) {
  if (host_language().log != nullptr) host_language().log(planner::plan_line(problem, plan));
}

const at::TensorBase* trained_leaf_under(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  return base.requires_grad() && base.is_leaf() ? &base : nullptr;
}

std::unique_ptr<ManagedDevice> make_device(const Settings& settings, c10::Device device) {
  if (settings.traced_kind) return make_shape_device(*settings.traced_kind);
  return device.is_cpu() ? make_cpu_device() : make_accelerator_device(device);
}

planner::Limits limits_for(const Settings& settings, ManagedDevice& device) {
  planner::Limits limits{.recompute = settings.recompute};
  limits.device_bytes =
      !settings.budget
          ? device.default_budget_bytes()
          : settings.budget->bytes(settings.budget->is_share ? device.total_bytes() : 0);
  if (const auto& host = settings.host_budget) {
    limits.host_bytes = host->bytes(host->is_share ? runtime::read_host_memory().total_bytes : 0);
  } else if (!device.torch_device().is_cpu()) {
    limits.host_bytes =
        runtime::read_host_memory().available_bytes / 2 / runtime::ranks_on_host(device.count());
  }
  return limits;
}

}  // namespace

Session::Lock::Lock(Session& session) {
  lock_without_deadlock(session.mutex_);
  enter(session);
}

Session::Lock::Lock(Session& session, std::try_to_lock_t /*tag*/) {
  if (session.mutex_.try_lock()) enter(session);
}

void Session::Lock::enter(Session& session) {
  session_ = &session;
  outer_ = std::exchange(innermost_locked, session_);
  if (++session.lock_depth_ == 1) session.apply_releases();
}

Session::Lock::~Lock() {
  if (session_ == nullptr) return;
  if (is_outermost()) session_->apply_releases();
  --session_->lock_depth_;
  innermost_locked = outer_;
  session_->mutex_.unlock();
}

Session* Session::Lock::innermost() {
  return innermost_locked != nullptr && innermost_locked->is_inherited() ? nullptr
                                                                         : innermost_locked;
}

std::shared_ptr<Session> Session::make(const Settings& settings, c10::Device device,
                                       std::function<bool(std::int64_t)> shed_elsewhere) {
  // A forked child has none of the threads that the destructor would wait for.
  return {new Session(settings, device, std::move(shed_elsewhere)), [](Session* session) {
            if (!session->is_inherited()) delete session;
          }};
}

Session::Session(const Settings& settings, c10::Device device,
                 std::function<bool(std::int64_t)> shed_elsewhere)
    : device_(make_device(settings, device)),
      limits_(limits_for(settings, *device_)),
      engine_(*device_,
              limits_.host_bytes > 0 ? named_in_profiler(device_->make_transfer(settings, warn))
                                     : nullptr,
              engine_options(settings, std::move(shed_elsewhere))),
      holdings_(*device_),
      state_finder_(holdings_),
      fork_count_(fork_count()) {
  device_->set_relieve([this](std::int64_t bytes) { return engine_.shed(bytes); });
}

runtime::EngineOptions Session::engine_options(const Settings& settings,
                                               std::function<bool(std::int64_t)> shed_elsewhere) {
  // Stopping an optimizer would leave some weights updated and others not.
  const auto may_exceed = [this] {
    return is_updating_ && !c10::GradMode::is_enabled() && !is_in_backward();
  };
  return {.limits = limits_,
          .sees_allocations = !device_->is_accelerator(),
          .saved_plan = settings.saved_plan,
          .warn = warn,
          .note_plan = log_plan,
          .may_exceed = may_exceed,
          .shed_elsewhere = std::move(shed_elsewhere)};
}

bool Session::is_inherited() const {
  return fork_count_ != fork_count();
}

void Session::enter_scope(const StepTensors& tensors, bool is_explicit) {
  // A checkpoint region calls the model again in backward. That is the same step, unless the step
  // began in such a call: then nothing else will end it.
  if ((is_explicit || is_step_stale_) && (!is_in_backward() || has_begun_in_backward_)) close();
  is_sharded_ = tensors.is_sharded;
  if (!is_in_step_) {
    has_begun_in_backward_ = is_in_backward();
    begin_step(tensors);
  } else {
    add_weights(tensors.weights);
  }
  groups_.push_back(std::make_shared<SaveGroup>());
  ++open_scopes_;
}

void Session::add_weights(c10::ArrayRef<at::Tensor> weights) {
  for (const at::Tensor& weight : weights) {
    const Holdings::Charge charge = holdings_.add_weight(weight);
    engine_.note_late_bytes(charge.bytes, charge.remembered_bytes);
  }
}

void Session::begin_step(const StepTensors& tensors) {
  state_finder_.stop();
  finds_state_ = false;
  expected_update_peak_bytes_ = std::exchange(update_peak_bytes_, 0);
  device_->begin_step(engine_.residency().transfer());
  const std::int64_t gone_bytes = holdings_.begin_step(tensors);
  opening_optimizer_bytes_ = holdings_.totals().optimizer_bytes;
  for (const auto& left_over : engine_.residency().values()) {
    if (!left_over->is_on_device()) continue;
    if (const c10::Storage storage = storage_of(*left_over->buffer)) device_->charge(storage);
  }
  for (const at::Tensor& input : tensors.inputs) {
    if (holdings_.manages(input)) device_->charge(input.storage());
  }
  const std::int64_t share =
      tensors.weights.empty() ? kUnknownModelsPerBudget : kUnknownInputsPerBudget;
  engine_.begin_step(device_->torch_device().is_cpu() ? limits_.device_bytes / share : 0,
                     gone_bytes);
  is_in_step_ = true;
  std::vector<std::int64_t> sizes_bytes;
  for (const at::Tensor& input : tensors.inputs) {
    if (holdings_.manages(input)) sizes_bytes.push_back(static_cast<std::int64_t>(input.nbytes()));
  }
  engine_.announce_inputs(sizes_bytes);
}

void Session::leave_scope(bool has_failed) {
  --open_scopes_;
  if (!has_failed) return;
  // The exception's traceback may keep the graph alive for long.
  has_failed_ = is_step_stale_ = true;
  if (!groups_.empty()) spend(*groups_.back());
}

void Session::close() {
  if (is_in_step_ && open_scopes_ == 0) end_step();
}

void Session::settle() {
  const auto is_over = [&] { return is_in_step_ && open_scopes_ == 0 && open_groups_ == 0; };
  if ((!is_over() && !has_releases_) || is_in_backward()) return;
  const Lock lock(*this);
  if (lock.is_outermost() && is_over()) end_step();
}

void Session::end_step() {
  spend_all_groups();
  groups_.clear();
  is_in_step_ = false;
  const bool is_complete = has_run_backward_ && !has_failed_;
  if (has_run_backward_ && !host_language().reports_optimizers &&
      device_->torch_device().is_cpu()) {
    state_finder_.start();
    finds_state_ = true;
  }
  is_step_stale_ = has_begun_in_backward_ = has_run_backward_ = has_failed_ = false;
  engine_.end_step(is_complete, device_->take_times());
  device_->end_step(engine_.stats().peak_bytes);
  const std::int64_t over_bytes = engine_.stats().peak_bytes - limits_.device_bytes;
  if (is_complete && over_bytes > 0 && !std::exchange(has_warned_of_overshoot_, true)) {
    warn("a step went up to " + format_bytes(over_bytes) +
         " over the budget, through memory that could not be foreseen. Later steps allow for it.");
  }
}

void Session::spend(SaveGroup& group) {
  if (!std::exchange(group.is_spent, true) && group.live_count > 0) --open_groups_;
}

void Session::spend_all_groups() {
  for (const auto& group : groups_) spend(*group);
}

std::shared_ptr<SaveGroup> Session::join_group() {
  if (groups_.empty()) groups_.push_back(std::make_shared<SaveGroup>());
  SaveGroup& group = *groups_.back();
  if (group.live_count++ == 0 && !group.is_spent) ++open_groups_;
  has_saves_ = engine_.save_count() > 0;
  return groups_.back();
}

void Session::release(runtime::Save* save, std::shared_ptr<SaveGroup> group) {
  {
    const std::lock_guard lock(releases_mutex_);
    releases_.emplace_back(save, std::move(group));
    has_releases_ = true;
  }
  const Lock applies_it_if_free(*this, std::try_to_lock);
}

void Session::apply_releases() {
  while (has_releases_) {
    std::unique_lock lock(releases_mutex_);
    const auto [save, group] = std::move(releases_.back());
    releases_.pop_back();
    has_releases_ = !releases_.empty();
    lock.unlock();
    if (save != nullptr) engine_.release(*save);
    has_saves_ = engine_.save_count() > 0;
    if (--group->live_count > 0 || group->is_spent) continue;
    --open_groups_;
    if (open_scopes_ == 0) is_step_stale_ = true;
  }
}

void Session::before_unpack(SaveGroup& group) {
  if (!is_in_backward()) return;
  if (!is_in_step_) {
    // Backward through a graph that an earlier step left. It goes on with that step's account.
    engine_.begin_step(0);
    is_in_step_ = true;
  }
  has_run_backward_ = true;
  if (!backward_keeps_graph()) spend(group);
  // A backward that builds a graph is part of a larger forward.
  if (!c10::GradMode::is_enabled()) is_step_stale_ = true;
}

runtime::Value& Session::value_of(const at::Tensor& tensor) {
  if (runtime::Value* known = engine_.residency().find(identity_of(tensor))) return *known;
  if (const at::TensorBase* base = trained_leaf_under(tensor)) add_weights(at::Tensor(*base));
  const bool is_weight = holdings_.is_weight(identity_of(tensor));
  if (!is_weight) {
    engine_.note_late_bytes(device_->charge(tensor.storage()));
    device_->take_in(tensor.storage());
  }
  runtime::Value& value = adopt(tensor, is_weight);
  value.is_foreign = true;
  return value;
}

runtime::Value& Session::adopt(const at::Tensor& tensor, bool is_weight) {
  runtime::Value& value =
      engine_.residency().adopt(std::make_unique<StorageBuffer>(tensor), is_weight);
  value.shape = shape_of(tensor);
  return value;
}

void Session::note_read(const at::Tensor& tensor) {
  if (!holdings_.manages(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  if (trained_leaf_under(tensor) != nullptr) {
    value_of(tensor);
  } else {
    engine_.note_late_bytes(device_->charge(tensor.storage()));
  }
}

void Session::find_state(c10::ArrayRef<at::Tensor> arguments, c10::ArrayRef<at::Tensor> written) {
  const bool is_inside_step =
      is_in_step_ && has_run_backward_ && !host_language().reports_optimizers;
  if ((!finds_state_ && !is_inside_step) || is_in_backward()) return;
  state_finder_.observe(arguments, written);
  finds_state_ = state_finder_.is_watching();
}

void Session::begin_update() {
  device_->take_unseen_peak_bytes();
  peak_before_update_bytes_ = engine_.stats().peak_bytes;
  is_updating_ = true;
}

void Session::end_update() {
  if (!is_updating_.exchange(false)) return;
  engine_.keeper().note_peak(device_->take_unseen_peak_bytes());
  const std::int64_t peak_bytes = engine_.stats().peak_bytes;
  if (peak_bytes > peak_before_update_bytes_) update_peak_bytes_ = peak_bytes;
  const bool is_over = peak_bytes > std::max(limits_.device_bytes, peak_before_update_bytes_);
  if (is_over) has_failed_ = is_in_step_;
  // A retained graph would otherwise keep the step open into whatever the thread does next.
  if (is_step_stale_) close();
  if (is_over)
    host_language().throw_budget_error(explain(
        {device_->torch_device().type(), limits_, holdings_.totals(), peak_bytes, 0, "", true}));
}

Stats Session::stats() {
  Stats stats = engine_.stats();
  // A plan ends with backward, unless the optimizer steps inside Runtime::step().
  if (stats.predicted_peak_bytes > 0) {
    stats.predicted_peak_bytes = std::max(stats.predicted_peak_bytes, expected_update_peak_bytes_);
  }
  if (auto* transfer = engine_.residency().transfer())
    stats.stall_seconds = transfer->stall_seconds();
  return stats;
}

const runtime::KnownStep& Session::last_known_step() const {
  const runtime::KnownStep* known = engine_.plan_cache().newest();
  TORCH_CHECK(known != nullptr, kNoGraphYet);
  return *known;
}

planner::Step Session::last_step(const ModuleNames& names) {
  const runtime::KnownStep& known = last_known_step();
  planner::Step step = to_step(known.recording, names);
  const Holdings::Totals totals = holdings_.totals();
  step.kind = device_->kind();
  step.weight_bytes = totals.weight_bytes;
  step.optimizer_bytes = totals.optimizer_bytes;
  if (!known.planned_opening_bytes) {
    // The next step will open with the state that the optimizer has made since.
    for (planner::Op& op : step.graph.ops) {
      op.background_bytes +=
          std::max<std::int64_t>(totals.optimizer_bytes - opening_optimizer_bytes_, 0);
    }
  }
  step.budget_bytes = limits_.device_bytes;
  step.host_budget_bytes = 0;
  step.recompute = limits_.recompute;
  planner::Run& run = step.run.emplace(planner::Run{.plan = known.plan});
  planner::Measurements& measured = run.measured.emplace(engine_.meter().last());
  if (runtime::TransferBackend* transfer = engine_.residency().transfer()) {
    step.host_budget_bytes = limits_.host_bytes;
    run.device.link_bytes_per_second = transfer->bytes_per_second() / known.link_slowdown;
    run.device.is_link_duplex = transfer->is_duplex();
    measured.stall_seconds = transfer->stall_seconds();
  }
  measured.level_bytes.resize(step.graph.ops.size());
  return step;
}

void Session::fail(const runtime::OverBudget& cause, std::string activity) {
  if (is_in_step_ && open_scopes_ == 0 && !is_in_backward()) {
    activity += " after forward (a step lasts until its graph has been used or dropped)";
  }
  has_failed_ = is_step_stale_ = is_in_step_;
  spend_all_groups();
  const BudgetError error =
      explain({device_->torch_device().type(), limits_, holdings_.totals(), cause.used_bytes,
               cause.wanted_bytes, std::move(activity), false, is_in_optimized_torchscript(),
               open_scopes_ > 0 && !c10::GradMode::is_enabled() && !is_in_backward()});
  host_language().throw_budget_error(error);
  throw error;
}

}  // namespace ebbtide::torch_ext

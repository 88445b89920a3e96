#include "torch_ext/step/state_offload.h"

#include <ebbtide/bytes.h>

#include <algorithm>
#include <utility>

#include "runtime/support/scope_exit.h"
#include "torch_ext/state/state_trial.h"
#include "torch_ext/step/session_setup.h"
#include "torch_ext/support/storage_guards.h"

namespace ebbtide::torch_ext {
namespace {

// Adam's two moments, and the copy of one that its update makes.
constexpr std::int64_t kUsualStatesPerWeight = 3;
// The window takes all the room that there is, so small tensors that no op foresees need some kept.
constexpr std::int64_t kMarginsPerBudget = 512;

const c10::VariableVersion& version_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

c10::VariableVersion no_version() {
  return {c10::VariableVersion::DISABLED};
}

}  // namespace

StateOffload::StateOffload(ManagedDevice& device, runtime::Engine& engine, Holdings& holdings,
                           runtime::TransferBackend* transfer, const planner::Limits& limits)
    : device_(device),
      engine_(engine),
      holdings_(holdings),
      transfer_(transfer),
      limits_(limits),
      mode_(transfer == nullptr ? Mode::kForbidden : Mode::kOff) {
  if (transfer == nullptr) return;
  // On the CPU, what is on the device cannot give its home to another tensor, as it can on a card.
  const std::int64_t extra_bytes = device.is_accelerator() ? 0 : limits.device_bytes;
  homes_ = std::make_unique<StateHomes>(*transfer, *engine.host_pool(), limits.host_bytes,
                                        extra_bytes, warn);
}

void StateOffload::set_owner(std::weak_ptr<void> owner) {
  if (homes_) homes_->set_owner(std::move(owner));
}

bool StateOffload::is_worth_moving(const c10::Storage& storage) const {
  // Below this, starting a copy takes longer than making it.
  constexpr std::int64_t kSmallestPerBudget = 8192;
  const std::int64_t least_bytes =
      std::clamp<std::int64_t>(limits_.device_bytes / kSmallestPerBudget, 8 << 10, 64 << 10);
  return storage && storage.device() == device_.torch_device() &&
         std::cmp_greater_equal(storage.nbytes(), least_bytes);
}

bool StateOffload::is_worth_moving(const at::Tensor& tensor) const {
  return holdings_.manages(tensor) && is_worth_moving(tensor.storage());
}

/// A view, as of DDP's buckets, belongs to whoever has the rest. A collective may still be using
/// one that must stay on the device.
bool StateOffload::is_own_gradient(const at::Tensor& gradient) const {
  if (!is_worth_moving(gradient) || gradient.nbytes() != gradient.storage().nbytes()) return false;
  const runtime::Value* value = engine_.find(identity_of(gradient));
  return value == nullptr || value->placement != planner::Placement::kDevice;
}

std::int64_t StateOffload::candidate_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [identity, weak] : candidates_) {
    const auto storage = weak.lock();
    if (storage && loading_bytes_ == 0 && !holdings_.is_weight(identity)) {
      bytes += static_cast<std::int64_t>(storage->nbytes());
    }
  }
  return bytes;
}

planner::StateSizes StateOffload::sizes() const {
  planner::StateSizes sizes = holdings_.totals();
  sizes.weight_bytes = std::max(sizes.weight_bytes, loading_bytes_);
  sizes.optimizer_bytes =
      std::max({sizes.optimizer_bytes, foreseen_optimizer_bytes_, candidate_bytes()});
  return sizes;
}

std::int64_t StateOffload::own_bytes() const {
  return std::max<std::int64_t>(engine_.aim_bytes() - other_bytes_, 0);
}

/// Call it between steps, once the holdings are known.
void StateOffload::measure_other_memory() {
  if (is_on() || !device_.is_accelerator()) return;
  std::int64_t state_bytes = holdings_.totals().weight_bytes + holdings_.totals().optimizer_bytes;
  for (const at::Tensor& weight : holdings_.weights()) {
    if (weight.is_leaf() && holdings_.manages(weight.grad())) state_bytes += weight.grad().nbytes();
  }
  other_bytes_ = std::max<std::int64_t>(device_.used_bytes() - state_bytes - candidate_bytes(), 0);
}

bool StateOffload::has_host_room() const {
  const std::int64_t window_bytes =
      is_on() ? standing_window_bytes_ : planner::largest_window_bytes(own_bytes());
  return planner::least_host_bytes(sizes(), window_bytes) <= limits_.host_bytes;
}

std::int64_t StateOffload::needed_host_bytes() const {
  if (!is_allowed() || !(has_lacked_host_memory_ || pager_.has_lacked_host_memory())) return 0;
  // How far the window will shrink is not known, so this is for the smallest.
  return planner::ample_host_bytes(sizes(), planner::window_bytes_for(0, own_bytes()));
}

bool StateOffload::may_be_needed_for(c10::ArrayRef<at::Tensor> weights) const {
  std::int64_t bytes = 0;
  for (const at::Tensor& weight : weights) {
    if (!is_plain(weight)) continue;
    bytes += static_cast<std::int64_t>(weight.nbytes()) *
             (weight.requires_grad() ? 2 + kUsualStatesPerWeight : 1);
  }
  return is_allowed() && bytes > limits_.device_bytes - other_bytes_;
}

bool StateOffload::may_update_not_fit() const {
  return device_.used_bytes() + kUsualStatesPerWeight * holdings_.totals().gradient_bytes >
         engine_.aim_bytes();
}

void StateOffload::stand_by() {
  if (mode_ == Mode::kOff) mode_ = Mode::kStandby;
  note_weight_sizes(holdings_.weights());
}

void StateOffload::note_weight_sizes(c10::ArrayRef<at::Tensor> weights) {
  for (const at::Tensor& weight : weights) weight_element_counts_.insert(weight.numel());
}

void StateOffload::begin_loading(c10::ArrayRef<at::Tensor> weights) {
  if (!is_allowed()) return;
  device_.begin_step(transfer_);
  measure_other_memory();
  if (may_be_needed_for(weights)) passes_trial();
  has_lacked_host_memory_ = false;
  stand_by();
  note_weight_sizes(weights);
  std::unordered_set<const void*> seen;
  for (const at::Tensor& weight : weights) {
    if (is_plain(weight) && seen.insert(weight.unsafeGetTensorImpl()).second) {
      loading_bytes_ += static_cast<std::int64_t>(weight.nbytes());
    }
  }
  if (device_.used_bytes() + loading_bytes_ > engine_.aim_bytes()) start();
}

void StateOffload::end_loading(c10::ArrayRef<at::Tensor> weights) {
  if (!is_allowed()) return;
  for (const at::Tensor& weight : weights) holdings_.add_weight(weight);
  loading_bytes_ = 0;
  if (is_on()) add_holdings();
}

void StateOffload::expect_optimizer_state(c10::ArrayRef<at::Tensor> weights, std::int64_t bytes) {
  if (!is_allowed()) return;
  device_.begin_step(transfer_);
  for (const at::Tensor& weight : weights) holdings_.add_weight(weight);
  measure_other_memory();
  foreseen_optimizer_bytes_ = std::max(foreseen_optimizer_bytes_, bytes);
  stand_by();
  if (device_.used_bytes() + bytes > engine_.aim_bytes()) start();
}

bool StateOffload::begin_step(const StepTensors& tensors, bool is_in_update) {
  if (tensors.is_sharded && !is_on()) mode_ = Mode::kForbidden;
  if (!is_allowed()) return true;
  foreseen_optimizer_bytes_ = tensors.foreseen_optimizer_bytes;
  // A step that is not told of its weights would take them for other memory.
  if (!tensors.weights.empty()) measure_other_memory();
  // Later there may be no room for the trial.
  if (device_.is_accelerator() && !has_tried_ && may_be_needed_for(tensors.weights)) passes_trial();
  if (!is_allowed()) return true;
  has_lacked_host_memory_ = false;
  std::erase_if(candidates_, [](const auto& entry) { return entry.second.expired(); });
  if (is_on()) {
    pager_.begin_step();
    add_holdings();
  } else {
    mode_ = Mode::kOff;
    // This is an optimizer's closure, and the update follows.
    if (is_in_update && may_be_needed_for(tensors.weights)) stand_by();
    const auto is_away = [&](const at::Tensor& weight) {
      return holdings_.manages(weight) && is_at_home(weight.storage()) &&
             PagedStorage::is_possible(weight.storage());
    };
    const planner::StateSizes present = holdings_.totals();
    const bool is_too_large = present.weight_bytes + present.optimizer_bytes > limits_.device_bytes;
    if (is_too_large || std::ranges::any_of(tensors.weights, is_away)) start();
    if (!is_on()) start_if_short_of(0);
    if (!is_on()) return !(is_too_large && has_lacked_host_memory_);
  }
  opening_window_bytes_ = standing_window_bytes_;
  pager_.set_is_cautious(false);
  before_op();
  evict(device_.used_bytes() - engine_.aim_bytes(), false, true);
  has_lacked_host_memory_ = !has_host_room();
  return !has_lacked_host_memory_;
}

void StateOffload::end_step(bool is_complete, bool sees_updates) {
  if (is_on()) {
    before_op();
    // What a step that failed has asked for says nothing of the next.
    if (!is_complete && opening_window_bytes_ > 0) set_standing_window(opening_window_bytes_);
    pager_.forget_pointers();
    if (!kNoticesPointers) pager_.expect_raw_writes();
    pager_.set_is_cautious(!kNoticesPointers);
    return;
  }
  if (!is_allowed() || !is_complete || sees_updates) return;
  // On an accelerator this is also how an optimizer's state is found at all.
  const bool has_state_to_find = device_.is_accelerator() && candidates_.empty();
  if (has_state_to_find || may_update_not_fit()) stand_by();
}

bool StateOffload::begin_update(bool is_made_of_ops) {
  if (!is_allowed()) return true;
  if (!is_on() && may_update_not_fit()) {
    stand_by();
    const std::int64_t new_bytes = foreseen_optimizer_bytes_ - holdings_.totals().optimizer_bytes;
    has_lacked_host_memory_ = false;
    if (new_bytes > 0) start_if_short_of(new_bytes);
    if (has_lacked_host_memory_) return false;
  }
  if (!is_on()) return true;
  before_op();
  pager_.forget_pointers();
  const bool is_cautious = !kNoticesPointers && !is_made_of_ops;
  if (is_cautious) pager_.expect_raw_writes();
  pager_.set_is_cautious(is_cautious);
  return true;
}

void StateOffload::end_update() {
  if (mode_ == Mode::kStandby) mode_ = Mode::kOff;
  if (!is_on()) return;
  pager_.end_round_at_next_step();
  kNoticesPointers ? pager_.settle() : pager_.expect_raw_writes();
  pager_.set_is_cautious(!kNoticesPointers);
}

void StateOffload::retire(bool restores) {
  if (mode_.exchange(Mode::kForbidden) != Mode::kOn) return;
  const runtime::ScopeExit stop([&] { pager_.stop(); });
  if (!restores) return;
  const std::int64_t room_bytes =
      device_.is_accelerator() ? device_.spare_bytes() : pager_.away_bytes();
  if (const std::int64_t away_bytes = pager_.fetch_all(room_bytes); away_bytes > 0) {
    warn(format_bytes(away_bytes) +
         " of weights, gradients and optimizer state stay in host memory, since the device has no "
         "room for them. They can be read and saved as ever, but ops on them are slow.");
  }
}

void StateOffload::start_if_short_of(std::int64_t bytes) {
  if (!is_on() && device_.used_bytes() + bytes > limits_.device_bytes) start();
}

bool StateOffload::passes_trial() {
  if (has_passed_trial_ || !device_.is_accelerator()) return true;
  const Home home = homes_->allocate(kStateTrialBytes);
  has_tried_ = true;
  has_lacked_host_memory_ = !home;
  try {
    const std::optional<std::string> fault = home ? try_moving_state(device_, home) : std::nullopt;
    has_passed_trial_ = home && !fault;
    if (fault) {
      mode_ = Mode::kForbidden;
      warn("weights, gradients and optimizer state stay on this device, because " + *fault + ".");
    }
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): it is tried again.
  }
  return has_passed_trial_;
}

bool StateOffload::start() {
  if (!is_allowed() || is_on() || is_starting_) return is_on();
  is_starting_ = true;
  const runtime::ScopeExit done([&] { is_starting_ = false; });
  has_lacked_host_memory_ = !has_host_room();
  if (has_lacked_host_memory_ || !passes_trial()) return false;
  mode_ = Mode::kOn;
  engine_.stop_watching();
  pager_.start({device_, *transfer_, *homes_, warn, limits_.device_bytes / kMarginsPerBudget,
                [this](std::int64_t bytes) { return make_room_to_fetch(bytes); },
                [this] { engine_.note_background_change(); }});
  for (const auto& [identity, weak] : candidates_) {
    const c10::Storage storage(weak.lock());
    if (storage) pager_.add(storage, StateKind::kOptimizer, no_version());
  }
  add_holdings();
  // All that is not state keeps the memory that it has.
  const std::int64_t room_bytes =
      engine_.aim_bytes() - device_.used_bytes() + pager_.counted_bytes();
  set_standing_window(planner::largest_window_bytes(own_bytes()));
  opening_window_bytes_ = standing_window_bytes_;
  pager_.set_window(std::clamp<std::int64_t>(room_bytes, 0, standing_window_bytes_));
  return true;
}

bool StateOffload::make_room_to_fetch(std::int64_t bytes) {
  try {
    return engine_.make_room_for_state(bytes, bytes);
  } catch (const runtime::OverBudget&) {
    // The room will come back, and meanwhile ops can use their state where it lies.
    if (pager_.is_held_up()) return false;
    throw;
  }
}

void StateOffload::add_holdings() {
  const std::vector<at::Tensor> weights = holdings_.weights();
  note_weight_sizes(weights);
  std::vector<const void*> identities;
  for (const at::Tensor& weight : weights) {
    add_weight(weight);
    identities.push_back(identity_of(weight));
  }
  pager_.expect_weights(identities);
  for (const c10::Storage& state : holdings_.optimizer_state()) {
    if (!is_worth_moving(state)) continue;
    own_if_loaded(state, 1);
    pager_.add(state, StateKind::kOptimizer, no_version());
  }
  for (const runtime::Value* value : engine_.list_values()) {
    if (value->is_on_device() && pager_.has(value->identity)) {
      engine_.set_paged(*engine_.find(value->identity));
    }
  }
  if (standing_window_bytes_ > 0) set_standing_window(standing_window_bytes_);
}

void StateOffload::add_weight(const at::Tensor& weight) {
  if (!is_on() || !is_worth_moving(weight)) return;
  own_if_loaded(weight.storage(), 0);
  pager_.add(weight.storage(),
             weight.requires_grad() ? StateKind::kWeight : StateKind::kFrozenWeight,
             version_of(weight));
  if (weight.is_leaf() && is_own_gradient(weight.grad())) {
    pager_.add(weight.grad().storage(), StateKind::kGradient, version_of(weight.grad()),
               identity_of(weight));
  }
}

/// It may be a value of the open step, whose span then ends.
void StateOffload::add_made(const c10::Storage& storage, StateKind kind,
                            const c10::VariableVersion& version, const void* weight) {
  if (!pager_.has(storage.unsafeGetStorageImpl())) {
    runtime::Value* value = engine_.find(storage.unsafeGetStorageImpl());
    if (!PagedStorage::is_possible(storage) || (value != nullptr && !engine_.give_away(*value)))
      return;
  }
  pager_.add(storage, kind, version, weight);
}

void StateOffload::note_accumulation(const at::Tensor& weight) {
  if (is_on() && is_worth_moving(weight)) accumulated_.emplace_back(weight.getIntrusivePtr());
}

void StateOffload::add_gradient_of(const at::Tensor& weight) {
  const at::Tensor& gradient = weight.grad();
  if (is_own_gradient(gradient)) {
    add_made(gradient.storage(), StateKind::kGradient, version_of(gradient), identity_of(weight));
  }
}

void StateOffload::before_op() {
  if (!is_on()) return;
  if (pager_.window_bytes() < standing_window_bytes_) {
    const std::int64_t free_bytes = engine_.aim_bytes() - device_.used_bytes();
    if (free_bytes > 0) {
      pager_.set_window(std::min(standing_window_bytes_, pager_.counted_bytes() + free_bytes));
    }
  }
  if (accumulated_.empty()) return;
  for (const WeakTensor& weak : std::exchange(accumulated_, {})) {
    if (auto weight = weak.lock()) add_gradient_of(at::Tensor(std::move(weight)));
  }
  pager_.trim();
}

void StateOffload::note_tensor(const at::Tensor& tensor, bool is_in_update) {
  if (!is_worth_moving(tensor) || (tensor.requires_grad() && loading_bytes_ == 0) ||
      pager_.has(identity_of(tensor)) || tensor.nbytes() != tensor.storage().nbytes() ||
      (!is_in_update && !weight_element_counts_.contains(tensor.numel()))) {
    return;
  }
  own_if_loaded(tensor.storage(), 0);
  constexpr std::size_t kPruningPeriod = 256;
  if (candidates_.size() % kPruningPeriod == 0) {
    std::erase_if(candidates_, [](const auto& entry) { return entry.second.expired(); });
  }
  candidates_.try_emplace(identity_of(tensor), tensor.storage().getWeakStorageImpl());
  if (!is_on()) return;
  add_made(tensor.storage(), StateKind::kOptimizer, version_of(tensor), nullptr);
  if (pager_.counted_bytes() > pager_.window_bytes()) pager_.set_window(pager_.window_bytes());
}

void StateOffload::add_optimizer_state(const c10::Storage& storage) {
  if (!is_on() || !is_worth_moving(storage)) return;
  add_made(storage, StateKind::kOptimizer, no_version(), nullptr);
  pager_.set_window(pager_.window_bytes());
}

void StateOffload::move_result(const at::Tensor& made, const at::Tensor& absent) {
  pager_.remove(identity_of(made));
  if (runtime::Value* value = engine_.find(identity_of(made))) engine_.give_away(*value);
  move_bytes_in(absent.storage(), made.storage());
  note_tensor(absent, true);
}

void StateOffload::set_standing_window(std::int64_t bytes) {
  // A recording holds the window in its background, so it is of no use with another.
  if (std::exchange(standing_window_bytes_, bytes) != bytes) engine_.learn_anew();
  pager_.set_pipeline(planner::pipeline_for(sizes(), bytes));
  homes_->set_aside(planner::ample_host_bytes(sizes(), bytes));
}

bool StateOffload::evict(std::int64_t bytes, bool is_certain, bool is_lasting) {
  if (bytes <= 0 || is_starting_) return false;
  const std::int64_t before_bytes = device_.used_bytes();
  if (!is_on()) {
    // Where it cannot help, the step fails as it would have without.
    if (!is_certain || !is_allowed() || sizes().total_bytes() < bytes) return false;
    if (!start()) return false;
  }
  const std::int64_t room_bytes =
      pager_.counted_bytes() - (device_.used_bytes() - (before_bytes - bytes));
  if (is_lasting) {
    set_standing_window(
        std::min(standing_window_bytes_, planner::window_bytes_for(room_bytes, own_bytes())));
  }
  pager_.set_window(std::clamp<std::int64_t>(
      room_bytes, 0, std::min(standing_window_bytes_, pager_.window_bytes())));
  return device_.used_bytes() < before_bytes;
}

void StateOffload::warn_of_overshoot() {
  if (std::exchange(has_warned_of_overshoot_, true)) return;
  warn(
      "an op outside any step, as in evaluation, went over the budget with all the weights away "
      "that could be. A smaller batch there would keep it.");
}

}  // namespace ebbtide::torch_ext

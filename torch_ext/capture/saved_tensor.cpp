#include "torch_ext/capture/saved_tensor.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "runtime/support/scope_exit.h"
#include "torch_ext/capture/deferred_value.h"
#include "torch_ext/capture/part_calls.h"
#include "torch_ext/capture/retried_saves.h"
#include "torch_ext/capture/save_interception.h"
#include "torch_ext/capture/step_hold.h"
#include "torch_ext/ops/marks.h"
#include "torch_ext/step/thread_state.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

/// What `.data =` has put into tensors that were saved with this storage.
struct Rebindings final : runtime::Save::Attachment {
  std::vector<std::pair<WeakTensor, at::Tensor>> data_by_tensor;
};

thread_local DeferredSaves* deferred_saves = nullptr;
/// Set during list_unpacked_tensors.
thread_local std::vector<SavedObject>* unpacked = nullptr;

/// A save that the user's own hooks take. It is theirs entirely, but it keeps the step open.
class UsersSave final : public ForwardingHooks {
 public:
  UsersSave(std::unique_ptr<SavedVariableHooks> users, std::shared_ptr<Session> session)
      : ForwardingHooks(std::move(users)), hold_(std::move(session)) {}

  at::Tensor call_unpack_hook() override {
    hold_.reach();
    const RerunMeter::Unpacking unpacking;
    // The hook may unpack other tensors.
    const runtime::ScopeExit restore(
        [outer = std::exchange(unpacked, nullptr)] { unpacked = outer; });
    return ForwardingHooks::call_unpack_hook();
  }

 private:
  StepHold hold_;
};

}  // namespace

/// One tensor that autograd has saved. Hooks switch off autograd's version check, so it is here.
class SavedTensor final : public torch::autograd::SavedVariableHooks {
 public:
  SavedTensor() = default;
  SavedTensor(const SavedTensor&) = delete;
  SavedTensor& operator=(const SavedTensor&) = delete;

  ~SavedTensor() override {
    if (waits_in_ != nullptr) std::ranges::replace(waits_in_->saves_, this, nullptr);
    if (session_ && !session_->is_inherited()) session_->release(save_, std::move(group_));
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    version_ = tensor.unsafeGetTensorImpl()->version_counter();
    saved_version_ = version_.current_version();
    tensor_ = tensor;
    if (!is_output_of_saving_node(tensor)) {
      original_ = WeakTensor(tensor.getIntrusivePtr());
      attributes_ = host_language().keep_attributes(tensor);
    }
    // Autograd keeps a leaf that it trains alive anyway.
    if (!is_plain(tensor) || (tensor.is_leaf() && tensor.requires_grad())) return keep_tensor();
    view_ = TensorView(tensor);
    mark_ = current_mark();
    if (Absence* absence = absence_in(tensor)) {
      wait_for_bytes(*absence);
    } else if (deferred_saves != nullptr) {
      waits_in_ = deferred_saves;
      waits_in_->saves_.push_back(this);
    } else if (const std::shared_ptr<Session> session = ThreadState::session_in_step()) {
      const Session::Lock lock(*session);
      const runtime::ScopeExit otherwise([&] { keep_tensor(); });
      hand_to(session);
    } else {
      keep_tensor();
    }
  }

  at::Tensor call_unpack_hook() override {
    check_version();
    if (unpacked != nullptr) {
      auto alive = original_ ? original_->lock() : decltype(original_->lock())();
      unpacked->push_back({alive ? at::Tensor(std::move(alive)) : at::Tensor(), attributes_});
    }
    if (!session_) return tensor_;
    TORCH_CHECK(!session_->is_inherited(),
                "ebbtide: backward cannot use a graph that was made before this process forked");
    const c10::impl::ExcludeDispatchKeyGuard unseen(kCaptureKey);
    const Session::Lock lock(*session_);
    resume(session_, *group_);
    if (pending_ && pending_->save == nullptr) return pending_->tensor;
    if (const auto pending = std::exchange(pending_, nullptr)) {
      save_ = std::exchange(pending->save, nullptr);
      tick_ = pending->tick;
    }
    if (const at::Tensor* data = rebound_data()) return *data;
    return session_->within_budget(
        save_->value->bytes, [&] { return describe_unpack(); },
        [&] {
          try {
            return rebuild();
          } catch (const std::runtime_error&) {
            session_->give_up_graphs();
            throw;
          }
        });
  }

  void stop_waiting() {
    waits_in_ = nullptr;
    keep_tensor();
  }

  /// Undefined once a session has it.
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }

  void hand_to(const std::shared_ptr<Session>& session) {
    if (!session->holdings().manages(tensor_) || !session->is_in_step()) return;
    runtime::Value& value = session->value_of(tensor_);
    if (value.is_weight) return;
    runtime::Engine& engine = session->engine();
    save_ = &engine.save(value);
    if (!session->device().is_on_home_stream()) mark_ = Mark::kKeep;
    if (placement_of(mark_) != planner::Placement::kAny)
      engine.restrict(value, placement_of(mark_));
    tick_ = engine.tick();
    group_ = session->join_group();
    session_ = session;
    tensor_.reset();
  }

 private:
  /// Backward gets the tensor with no bytes, unless something has needed them meanwhile.
  void wait_for_bytes(Absence& absence) {
    keep_tensor();
    if (absence.session->is_inherited()) return;
    const Session::Lock lock(*absence.session);
    if (!absence.session->is_in_step()) return;
    session_ = absence.session;
    group_ = session_->join_group();
    pending_ = std::make_shared<PendingSave>();
    pending_->session = session_;
    pending_->tensor = std::exchange(tensor_, {});
    if (auto* deferred = dynamic_cast<DeferredValue*>(&absence))
      deferred->saves.push_back(pending_);
  }

  /// For a tensor that no session takes. If it has history, holding it would make a cycle when it
  /// is the saving node's own output.
  void keep_tensor() {
    if (tensor_.defined() && !tensor_.is_leaf()) tensor_ = tensor_.tensor_data();
  }

  [[nodiscard]] std::string describe_unpack() const {
    return c10::str("bringing back a saved tensor of shape ", view_.sizes());
  }

  void check_version() const {
    if (version_.current_version() == saved_version_) return;
    const std::string type =
        session_ ? c10::toString(view_.type()) : c10::toString(tensor_.scalar_type());
    const std::string shape = session_              ? c10::str(view_.sizes())
                              : tensor_.is_nested() ? ""
                                                    : c10::str(tensor_.sym_sizes());
    TORCH_CHECK(false,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [torch.",
                type, "Tensor ", shape, "] is at version ", version_.current_version(),
                "; expected version ", saved_version_,
                " instead. Hint: enable anomaly detection to find the operation that failed to "
                "compute its gradient, with torch.autograd.set_detect_anomaly(True).");
  }

  [[nodiscard]] const at::Tensor* rebound_data() const {
    if (!save_->attachment || !original_) return nullptr;
    for (const auto& [tensor, data] : static_cast<Rebindings&>(*save_->attachment).data_by_tensor) {
      if (tensor == *original_) return &data;
    }
    return nullptr;
  }

  at::Tensor rebuild() {
    const runtime::Value& value = session_->engine().unpack(*save_, tick_);
    c10::Storage storage = storage_of(*value.buffer);
    session_->after_unpack(value);
    session_->device().hand_over(storage);
    std::optional<BareDispatch> outside_inference_mode;
    if (c10::InferenceMode::is_enabled()) outside_inference_mode.emplace();
    at::Tensor tensor = view_.over(std::move(storage));
    tensor.unsafeGetTensorImpl()->set_version_counter(version_);
    return tensor;
  }

  c10::VariableVersion version_{c10::VariableVersion::DISABLED};
  std::uint32_t saved_version_ = 0;
  Mark mark_ = Mark::kNone;
  /// Kept until a session has it, which may be never.
  at::Tensor tensor_;
  DeferredSaves* waits_in_ = nullptr;
  /// Set where plain autograd would have kept the tensor itself, and so would see `.data =`.
  std::optional<WeakTensor> original_;
  /// See HostLanguage::keep_attributes.
  std::shared_ptr<void> attributes_;

  std::shared_ptr<Session> session_;
  std::shared_ptr<SaveGroup> group_;
  /// One of the two is set, if there is a session.
  runtime::Save* save_ = nullptr;
  std::shared_ptr<PendingSave> pending_;
  TensorView view_;
  std::int64_t tick_ = 0;
};

DeferredSaves::DeferredSaves(const std::shared_ptr<Session>& session)
    : session_(session), outer_(std::exchange(deferred_saves, this)) {}

DeferredSaves::~DeferredSaves() {
  deferred_saves = outer_;
  for (SavedTensor* save : saves_) {
    if (save != nullptr) save->stop_waiting();
  }
}

const at::Tensor* DeferredSaves::find_clone_of(const at::Tensor& original) const {
  const at::Tensor* clone = nullptr;
  for (const SavedTensor* save : saves_) {
    if (save == nullptr || !session_->holdings().manages(save->tensor())) continue;
    const at::Tensor& saved = save->tensor();
    if (saved.unsafeGetTensorImpl()->is_wrapped_number() ||
        session_->engine().find(identity_of(saved)) != nullptr) {
      continue;
    }
    if (saved.sizes() != original.sizes() || saved.scalar_type() != original.scalar_type() ||
        (clone != nullptr && !clone->is_same(saved))) {
      return nullptr;
    }
    clone = &saved;
  }
  return clone;
}

void DeferredSaves::hand_over() {
  for (SavedTensor* save : saves_) {
    if (save != nullptr) save->hand_to(session_);
  }
}

void rebind_saves(Session& session, const at::Tensor& tensor, const at::Tensor& data) {
  const WeakTensor key(tensor.getIntrusivePtr());
  for (const runtime::Value* value : session.engine().list_values()) {
    if (!value->is_saved() || !value->save->attachment) continue;
    for (auto& entry : static_cast<Rebindings&>(*value->save->attachment).data_by_tensor) {
      if (entry.first == key) entry.second = data.tensor_data();
    }
  }
  if (!session.holdings().manages(tensor)) return;
  runtime::Value* value = session.engine().find(identity_of(tensor));
  if (value == nullptr || !value->is_saved()) return;
  auto& attachment = value->save->attachment;
  if (!attachment) attachment = std::make_unique<Rebindings>();
  static_cast<Rebindings&>(*attachment).data_by_tensor.emplace_back(key, data.tensor_data());
}

std::vector<SavedObject> list_unpacked_tensors(c10::function_ref<void()> unpack) {
  std::vector<SavedObject> listed;
  const runtime::ScopeExit restore(
      [outer = std::exchange(unpacked, &listed)] { unpacked = outer; });
  unpack();
  return listed;
}

void install_saved_tensor_hooks() {
  intercept_saved_tensors(
      [] {
        if (deferred_saves != nullptr) return !is_compiling();
        if (is_compiling() || CallingThread::is_working_for_another()) return false;
        const ThreadState* thread = ThreadState::find();
        if (thread != nullptr && thread->scope != nullptr && thread->scope->is_pending) {
          thread->scope->open_for({});
        }
        if (ThreadState::session_in_step() != nullptr) return true;
        note_graph_outside_steps();
        return RetriedSaves::concern_next_save();
      },
      [](Hooks users) -> Hooks {
        if (!users) return std::make_unique<SavedTensor>();
        users = RetriedSaves::packing_once(std::move(users));
        std::shared_ptr<Session> session = ThreadState::session_in_step();
        return session ? std::make_unique<UsersSave>(std::move(users), std::move(session))
                       : std::move(users);
      });
}

}  // namespace ebbtide::torch_ext

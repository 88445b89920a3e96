#include "torch_ext/capture/separable_op.h"

#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <utility>

#include "torch_ext/capture/absent_tensors.h"
#include "torch_ext/capture/chain_run.h"
#include "torch_ext/capture/kernel_bypass.h"
#include "torch_ext/capture/linked_chain.h"
#include "torch_ext/ops/marks.h"
#include "torch_ext/pieces/find_rows.h"
#include "torch_ext/step/session_setup.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

// A result that is smaller than this share of the budget is not what sets the floor.
constexpr std::int64_t kSmallestSplitsPerBudget = 256;
// An operand of up to this share of the op's size is copied, and a larger one is saved.
constexpr std::int64_t kLiteralsPerOp = 32;
constexpr std::size_t kMostLinks = 64;

}  // namespace

bool SeparableOp::concerns(Session& session, const Invocation& call, const OpTensors& tensors) {
  const Separability kind = call.traits.separability;
  if (kind == Separability::kNone) return false;
  if (session.deferrals().count > 0 && std::ranges::any_of(tensors.all, deferred_value_in))
    return true;
  if (!tensors.written.empty()) return false;
  if (session.deferrals().forced_piece_rows > 0) return session.may_split_ops();
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors.all) {
    if (!is_plain(tensor)) return false;
    elements = std::max(elements, tensor.numel());
  }
  if ((kind == Separability::kZeros || kind == Separability::kSliceBackward) &&
      call.arguments[1].isIntList()) {
    elements = c10::multiply_integers(call.arguments[1].toDimVector());
  }
  return elements * std::int64_t{sizeof(float)} >=
             session.budget_bytes() / kSmallestSplitsPerBudget &&
         session.may_split_ops();
}

const DeferredValue* SeparableOp::own_deferred(const at::Tensor& tensor) const {
  const DeferredValue* deferred = deferred_value_in(tensor);
  return deferred != nullptr && deferred->session == session_ && deferred->op ? deferred : nullptr;
}

bool SeparableOp::is_small(const RowOp& op, const RowOp::Operand& operand) const {
  // A piece of a copy would not be aligned as the original is.
  if (operand.argument == 0 && op.kind() >= Separability::kSoftmax &&
      op.kind() <= Separability::kRowReduction) {
    return false;
  }
  return operand.view.extent().count() * tensor_of(operand).element_size() * kLiteralsPerOp <=
         op.rows * op.widest_row_bytes();
}

bool SeparableOp::can_stay_deferred(const RowOp& op, const RowOp::Operand& operand) const {
  const DeferredValue* deferred = own_deferred(tensor_of(operand));
  // The sum of nll_loss needs all of its target at once.
  const bool is_target = op.kind() == Separability::kNllLoss && operand.argument > 0;
  return deferred != nullptr && !is_target && operand.view.is_ascending() &&
         operand.view.type() == deferred->op->op->type;
}

bool SeparableOp::can_work_in_place() const {
  const at::Tensor& self = tensors_.all.front();
  const auto is_in_the_way = [&](const at::Tensor& other) {
    // For its gradient, autograd would clone the old contents behind the capture's back.
    return identity_of(other) == identity_of(self) ||
           (other.requires_grad() && c10::GradMode::is_enabled());
  };
  return own_deferred(self) != nullptr && self.is_contiguous() &&
         self.nbytes() == self.storage().nbytes() &&
         std::none_of(tensors_.all.begin() + 1, tensors_.all.end(), is_in_the_way);
}

/// A large operand must be one that the engine can hold, and that is written only by ops.
bool SeparableOp::has_usable_operands(const RowOp& op) const {
  return std::ranges::all_of(op.operands, [&](const RowOp::Operand& operand) {
    const at::Tensor& tensor = tensor_of(operand);
    if (absence_in(tensor) != nullptr || is_small(op, operand)) return true;
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    return session_->holdings().manages(tensor) && tensor.storage().resizable() &&
           !session_->holdings().is_weight(identity_of(tensor)) &&
           !(base.is_leaf() && base.requires_grad());
  });
}

/// A chain needs all its sources at once, where its ops would have needed two at a time.
bool SeparableOp::is_too_long(const RowOp& op) const {
  std::size_t link_count = 0;
  std::unordered_map<const void*, std::int64_t> source_bytes;
  for (const RowOp::Operand& operand : op.operands) {
    const at::Tensor& tensor = tensor_of(operand);
    if (const DeferredValue* deferred = own_deferred(tensor)) {
      const LinkedChain linked(deferred->op);
      link_count += linked.links.size();
      for (const LinkedChain::Source& source : linked.sources) {
        source_bytes[source.holders.front()->value()] = source.holders.front()->bytes();
      }
    } else if (!is_small(op, operand)) {
      const runtime::Value* value = session_->engine().find(identity_of(tensor));
      source_bytes[value != nullptr ? value : identity_of(tensor)] =
          static_cast<std::int64_t>(tensor.storage().nbytes());
    }
  }
  std::int64_t total_bytes = 0;
  std::int64_t largest_bytes = op.rows * op.widest_row_bytes();
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): a sum and a maximum.
  for (const auto& entry : source_bytes) {
    total_bytes += entry.second;
    largest_bytes = std::max(largest_bytes, entry.second);
  }
  return link_count >= kMostLinks || 2 * total_bytes > 5 * largest_bytes;
}

c10::SmallVector<const void*, 3> SeparableOp::input_identities() const {
  c10::SmallVector<const void*, 3> identities;
  for (const at::Tensor& tensor : tensors_.all) identities.push_back(identity_of(tensor));
  return identities;
}

/// All but the deferred operands that the chain can go through, and tensors that give only a shape.
/// They then stay while room is made for the op.
void SeparableOp::bring_back_operands(const RowOp& op) {
  c10::SmallVector<at::Tensor, 4> needed;
  for (const c10::IValue& argument : op.arguments) {
    if (argument.isTensor()) needed.push_back(argument.toTensor());
  }
  const bool must_end_chain = !op.reduces() && is_too_long(op);
  for (const RowOp::Operand& operand : op.operands) {
    if (must_end_chain || !can_stay_deferred(op, operand)) needed.push_back(tensor_of(operand));
  }
  bring_back(needed);
  for (const at::Tensor& tensor : needed) {
    runtime::Value* value = session_->holdings().manages(tensor)
                                ? session_->engine().find(identity_of(tensor))
                                : nullptr;
    if (value != nullptr) session_->engine().keep_for_next_op(*value);
  }
}

/// Whether a deferred value of its width and size is waiting. The two mostly meet, and a result
/// that fits only while that one's source is evicted would then not.
bool SeparableOp::is_beside_deferred(const SplitHistory::Call& summary) const {
  if (session_->deferrals().count == 0) return false;
  return std::ranges::any_of(session_->deferrals().storages, [&](const WeakStorage& weak) {
    const c10::Storage storage(weak.lock());
    const auto* deferred = storage ? dynamic_cast<DeferredValue*>(absence_of(storage)) : nullptr;
    return deferred != nullptr && deferred->op &&
           deferred->op->op->row_elements() == summary.width &&
           deferred->op->op->bytes() <= kLargestSizeRatio * summary.bytes;
  });
}

bool SeparableOp::wants_split(const RowOp& op) {
  const auto is_deferred = [&](const RowOp::Operand& each) {
    return own_deferred(tensor_of(each)) != nullptr;
  };
  if (std::ranges::any_of(op.operands, is_deferred)) return true;
  if (op.kind() == Separability::kNllLossBackward &&
      own_deferred(call_.arguments[1].toTensor()) != nullptr) {
    return true;
  }
  if (op.is_in_place()) return false;
  if (session_->deferrals().forced_piece_rows > 0) return true;
  if (op.reduces() && !copies_what_it_reduces(call_.traits)) return false;
  const SplitHistory::Call summary(op, is_in_backward());
  if (session_->deferrals().history.is_to_be_split(summary)) return true;
  if (op.device.is_meta()) return false;
  if (is_beside_deferred(summary)) return true;
  // Otherwise many tensors set the floor, and moving those that the program holds lowers it.
  constexpr std::int64_t kSplitsPerRoom = 10;
  if (summary.bytes * kSplitsPerRoom <
      session_->budget_bytes() - session_->engine().opening_bytes()) {
    return false;
  }
  // A gradient that comes from next to nothing leads to another of its size, or to pieces of one.
  const bool starts_gradient = op.operands.empty() || op.kind() == Separability::kNllLossBackward;
  constexpr std::int64_t kMarginsPerBudget = 32;
  const std::int64_t margin_bytes =
      starts_gradient && is_in_backward() ? session_->budget_bytes() / kMarginsPerBudget : 0;
  return !can_fit_whole(*session_, summary.bytes + margin_bytes, summary.bytes);
}

bool SeparableOp::passes_trial(const RowOp& op) {
  PieceTrials& trials = session_->deferrals().trials;
  if (trials.is_untried(op) && session_->device().is_accelerator()) {
    session_->engine().make_room_between_ops(PieceTrials::workspace_bytes(op));
  }
  return trials.passes(op, session_->device(), warn);
}

std::shared_ptr<const DeferredOp> SeparableOp::defer(RowOp op) {
  const auto copy_of = [&](const at::Tensor& tensor) {
    if (!op.device.is_meta()) {
      session_->engine().make_room_between_ops(static_cast<std::int64_t>(tensor.nbytes()));
    }
    const BareDispatch bare;
    return session_->device().with_retries([&] { return tensor.clone(); });
  };
  for (c10::IValue& argument : op.arguments) {
    const bool is_tensor = argument.isTensor() && argument.toTensor().defined();
    // A wrapped number belongs to this call alone. Any other may be changed later.
    if (is_tensor && !argument.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
      argument = copy_of(argument.toTensor());
    }
  }
  auto deferred = std::make_shared<DeferredOp>();
  for (RowOp::Operand& operand : op.operands) {
    const at::Tensor& tensor = tensor_of(operand);
    DeferredOp::Input& input = deferred->inputs.emplace_back();
    if (const DeferredValue* earlier = own_deferred(tensor)) {
      input.op = earlier->op;
    } else if (is_small(op, operand)) {
      const Range extent = operand.view.extent();
      const TensorView span(extent.count(), 1, extent.first, tensor.scalar_type(), false, false);
      operand.literal = copy_of(span.over(tensor.storage()));
    } else {
      input.source = std::make_shared<ChainSource>(session_, tensor);
      session_->deferrals().sources.push_back(input.source);
    }
  }
  deferred->op = std::make_shared<RowOp>(std::move(op));
  return deferred;
}

void SeparableOp::end_call(const std::shared_ptr<const DeferredOp>& deferred) {
  const RowOp& op = *deferred->op;
  if (op.reduces()) {
    torch::jit::Stack results = run_chain(session_, deferred);
    return run_without_kernel(call_, std::move(results));
  }
  if (op.is_in_place()) {
    run_without_kernel(call_, {call_.arguments[0]});
    deferred_value_in(tensors_.all.front())->op = deferred;
    return;
  }
  auto absence = std::make_unique<DeferredValue>(session_, deferred);
  DeferredValue& value = *absence;
  const TensorView view(op.sizes, c10::contiguous_strides(op.sizes), 0, op.type, false, false);
  const at::Tensor result =
      view.over(make_absent_storage(op.device, op.bytes(), std::move(absence)));
  value.version = result.unsafeGetTensorImpl()->version_counter();
  value.requires_grad =
      c10::GradMode::is_enabled() && std::ranges::any_of(tensors_.all, [](const at::Tensor& each) {
        return each.requires_grad();
      });
  session_->deferrals().storages.push_back(result.storage().getWeakStorageImpl());
  run_without_kernel(call_, {result});
}

bool SeparableOp::run_if_split() {
  const Session::Lock lock(*session_);
  if (!session_->is_in_step() || !session_->device().is_on_home_stream() ||
      current_mark() != Mark::kNone) {
    return false;
  }
  std::optional<RowOp> op = find_rows(call_, session_->device());
  if (!op || op->row_sizes.size() > 1 || !has_usable_operands(*op) ||
      (op->is_in_place() && !can_work_in_place())) {
    return false;
  }
  const auto describe = [&] {
    return c10::str(call_.traits.name, " on ", op->sizes, ", run in pieces");
  };
  const auto deferred = session_->within_budget(op->bytes(), describe, [&] {
    bring_back_operands(*op);
    summary_.emplace(*op, is_in_backward());
    if (!wants_split(*op) || !passes_trial(*op)) return std::shared_ptr<const DeferredOp>();
    session_->engine().stop_watching();
    if (session_->deferrals().history.note_split(*summary_, input_identities())) {
      session_->engine().learn_anew();
    }
    return defer(*op);
  });
  if (!deferred) return false;
  op.reset();
  ++session_->deferrals().split_op_count;
  end_call(deferred);
  return true;
}

void SeparableOp::note_whole_run() {
  if (!summary_ || call_.results.empty() || !call_.results[0].isTensor()) return;
  const Session::Lock lock(*session_);
  // A plan's step has nothing left to learn.
  if (session_->engine().is_planned() || session_->engine().is_watched()) return;
  session_->deferrals().history.note_whole(*summary_, input_identities(),
                                           call_.results[0].toTensor().storage());
}

}  // namespace ebbtide::torch_ext

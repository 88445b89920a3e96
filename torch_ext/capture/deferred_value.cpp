#include "torch_ext/capture/deferred_value.h"

#include <utility>

#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {

ChainSource::ChainSource(std::shared_ptr<Session> session, const at::Tensor& tensor)
    : session_(std::move(session)),
      save_(&session_->engine().save(session_->value_of(tensor))),
      tick_(session_->engine().tick()),
      bytes_(save_->value->bytes),
      version_(tensor.unsafeGetTensorImpl()->version_counter()) {
  note_reshape();
  try {
    fingerprint_ = fingerprint();
  } catch (...) {
    session_->engine().release(*save_);
    throw;
  }
}

ChainSource::~ChainSource() {
  if (save_ != nullptr && !session_->is_inherited()) session_->release(save_, nullptr);
}

std::optional<std::uint64_t> ChainSource::fingerprint() const {
  if (!session_->verifies()) return std::nullopt;
  return session_->device().fingerprint(*save_->value->buffer);
}

c10::Storage ChainSource::fetch() {
  if (save_ == nullptr) return copy_;
  const runtime::Value& value = session_->engine().unpack(*save_, tick_, is_in_backward());
  c10::Storage storage = storage_of(*value.buffer);
  session_->after_unpack(value);
  return storage;
}

void ChainSource::require_unchanged() {
  if (save_ == nullptr) return;
  TORCH_CHECK(
      (!version_.enabled() || version_.current_version() == known_version_) &&
          save_->value->buffer->bytes() == bytes_ && fingerprint() == fingerprint_,
      "ebbtide: ops that run in pieces need a tensor as it was when they were called, but it has "
      "since been changed through a raw pointer or by another thread. Change a clone of it, or "
      "pass "
      "split_ops=False.");
}

void ChainSource::note_reshape() {
  if (version_.enabled()) known_version_ = version_.current_version();
}

void ChainSource::replace(const at::Tensor& copy) {
  runtime::Engine& engine = session_->engine();
  runtime::Save* const old = std::exchange(
      save_, session_->is_in_step() ? &engine.save(session_->value_of(copy)) : nullptr);
  if (save_ == nullptr) copy_ = copy.storage();
  version_ = c10::VariableVersion(c10::VariableVersion::DISABLED);
  session_->release(old, nullptr);
}

PendingSave::~PendingSave() {
  if (save != nullptr && !session->is_inherited()) session->release(save, nullptr);
}

DeferredValue::DeferredValue(const std::shared_ptr<Session>& owner,
                             std::shared_ptr<const DeferredOp> last)
    : Absence(owner), op(std::move(last)), is_of_backward(is_in_backward()) {
  ++session->deferrals().count;
}

DeferredValue::~DeferredValue() {
  --session->deferrals().count;
}

Absence* absence_in(const at::Tensor& tensor) {
  return tensor.defined() && is_plain(tensor) ? absence_of(tensor.storage()) : nullptr;
}

}  // namespace ebbtide::torch_ext

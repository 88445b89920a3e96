#include "torch_ext/step/held_tensors.h"

#include <algorithm>
#include <utility>

#include "torch_ext/device/exports.h"
#include "torch_ext/support/storage_guards.h"

namespace ebbtide::torch_ext {

bool HeldTensors::watch(const c10::Storage& storage, bool is_autograds) {
  if (storage.device().is_meta()) return true;
  // Where pointers go unnoticed, only note_detached tells of an export.
  if ((!kNoticesPointers && !is_autograds) || !watch_pointer(*storage.unsafeGetStorageImpl())) {
    return false;
  }
  if (!threads_) threads_.emplace();
  watched_.push_back(storage.getWeakStorageImpl());
  return true;
}

void HeldTensors::watch_for_kernels(runtime::Value& value) {
  const c10::Storage storage = storage_of(*value.buffer);
  if (storage.device().is_meta()) return;
  if (watch_pointer(*storage.unsafeGetStorageImpl()))
    watched_.push_back(storage.getWeakStorageImpl());
  static_cast<StorageBuffer&>(*value.buffer).expect_untaken_pointer();
}

void HeldTensors::note_exposure(runtime::Value& value) {
  if (static_cast<StorageBuffer&>(*value.buffer).expects_untaken_pointer()) {
    stop_watching_pointer(*storage_of(*value.buffer).unsafeGetStorageImpl());
  }
}

void HeldTensors::note_detached(const at::Tensor& alias) {
  if (threads_) detached_.emplace_back(alias.getIntrusivePtr());
}

void HeldTensors::drop_weak_reference(const at::Tensor& alias) {
  std::erase(detached_, WeakTensor(alias.getIntrusivePtr()));
}

bool HeldTensors::has_exported_alias(const c10::Storage& storage) const {
  if (has_live_export(storage.unsafeGetStorageImpl())) return true;
  // A read-only export goes unnoticed in any torch, but shows as a reference beside the program's.
  constexpr std::size_t kMostReferences = kNoticesPointers ? 1 : 0;
  return std::ranges::any_of(detached_, [&](const WeakTensor& weak) {
    if (weak.use_count() <= kMostReferences) return false;
    const auto alias = weak.lock();
    return alias &&
           alias->unsafe_storage().unsafeGetStorageImpl() == storage.unsafeGetStorageImpl();
  });
}

runtime::BufferPtr HeldTensors::move_out(runtime::Value& value, std::shared_ptr<Session> session) {
  const c10::Storage storage = storage_of(*value.buffer);
  const auto is_unread = [&] {
    return !value.buffer->is_exported() && !has_exported_alias(storage) &&
           is_pointer_untaken(*storage.unsafeGetStorageImpl());
  };
  if (!threads_ || !storage || !is_unread()) return nullptr;
  announce_absence(storage);
  if (!OtherThreads::wait_for_running_ops() || !is_unread()) {
    allow_pointer(*storage.unsafeGetStorageImpl());
    return nullptr;
  }
  // Their kernels may be queued on streams of their own.
  if (threads_->have_run_ops()) device_.synchronize();
  return device_.buffer_of(
      move_bytes_out(storage, std::make_unique<Vacancy>(std::move(session), value)));
}

void HeldTensors::end_step() {
  for (const WeakStorage& weak : watched_) {
    if (const auto storage = weak.lock()) stop_watching_pointer(*storage);
  }
  watched_.clear();
  detached_.clear();
  threads_.reset();
}

}  // namespace ebbtide::torch_ext

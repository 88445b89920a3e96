#include "torch_ext/support/storage_guards.h"

#include <c10/core/impl/COW.h>

#include <utility>
#include <vector>

#include "torch_ext/support/per_thread.h"

namespace ebbtide::torch_ext {

// Torch 2.11 has no call that takes the error back. An explicit instantiation may name a private
// member.
void clear_pointer_error(c10::StorageImpl& storage);
template <auto kThrows>
struct PointerErrorAccess {
  friend void clear_pointer_error(c10::StorageImpl& storage) { storage.*kThrows = false; }
};
template struct PointerErrorAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

namespace {

struct ExcusedStorages {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> all;
};

thread_local bool is_excusing = false;
thread_local bool has_excused_storages = false;

/// Torch takes the hook off once it has run, which is how a taken pointer shows. It is put back on
/// the storages that are listed here.
void note_pointer(c10::StorageImpl* storage) {
  if (!is_excusing) return;
  has_excused_storages = true;
  PerThread<ExcusedStorages>::find_or_make().all.emplace_back(
      c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
}

void watch_excused_storages() {
  if (!std::exchange(has_excused_storages, false)) return;
  for (const auto& weak : std::exchange(PerThread<ExcusedStorages>::find_or_make().all, {})) {
    if (const auto storage = weak.lock()) watch_pointer(*storage);
  }
}

}  // namespace

// Generic lambdas keep each branch from being compiled against the other torch.

void allow_pointer(c10::StorageImpl& storage) {
  [](auto& impl) {
    if constexpr (requires { impl.clear_data_ptr_access_error_msg_(); }) {
      impl.clear_data_ptr_access_error_msg_();
    } else {
      clear_pointer_error(impl);
    }
  }(storage);
}

bool watch_pointer(c10::StorageImpl& storage) {
  return []<typename Storage>([[maybe_unused]] Storage& impl, [[maybe_unused]] auto hook) {
    if constexpr (HasPointerHook<Storage>) {
      if (impl.has_materializer()) return false;
      impl.set_materializer(hook);
    }
    return true;
  }(storage, &note_pointer);
}

void stop_watching_pointer(c10::StorageImpl& storage) {
  if (!is_pointer_untaken(storage)) return;
  []<typename Storage>([[maybe_unused]] Storage& impl) {
    if constexpr (HasPointerHook<Storage>) impl.clear_materializer();
  }(storage);
}

bool is_pointer_untaken(c10::StorageImpl& storage) {
  watch_excused_storages();
  return []<typename Storage>(Storage& impl) {
    if constexpr (HasPointerHook<Storage>) {
      return impl.has_materializer() &&
             !c10::impl::cow::is_cow_data_ptr(impl._mutable_data_ptr_no_checks());
    } else {
      // Saving, sharing and other uses of the storage itself go through its Python object.
      return impl.pyobj_slot()->load_pyobj() == nullptr;
    }
  }(storage);
}

bool are_pointers_excused() {
  return is_excusing;
}

void excuse_pointers(bool is_on) {
  is_excusing = is_on;
  watch_excused_storages();
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/state/paged_storage.h"

#include <ATen/MapAllocator.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "torch_ext/device/absent_storage.h"
#include "torch_ext/device/exports.h"
#include "torch_ext/support/storage_guards.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

/// Torch knows such memory by its deleter, so that must stay.
bool is_shared_memory(const c10::DataPtr& data) {
  return at::MapAllocator::fromDataPtr(data) != nullptr ||
         at::RefcountedMapAllocator::fromDataPtr(data) != nullptr;
}

/// It is on the CPU, in memory that is not the allocator's: a mapped file, say.
bool is_outside_torch(const c10::Storage& storage) {
  const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return storage.device().is_cpu() && storage.allocator() == nullptr &&
         data.get() != data.get_context() && !is_shared_memory(data);
}

bool has_second_holder(const WeakTensor& alias) {
  return alias.use_count() > 1;
}

}  // namespace

void own_if_loaded(const c10::Storage& storage, std::size_t callers_references) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (!storage.device().is_cpu() || impl.allocator() != nullptr ||
      impl._mutable_data_ptr_no_checks().get() != impl._mutable_data_ptr_no_checks().get_context())
    return;
  // A NumPy array would refer to it through a second tensor.
  const std::size_t other_references =
      callers_references + (impl.pyobj_slot()->load_pyobj() == nullptr ? 0 : 1);
  if (storage.use_count() > 1 + other_references) return;
  impl.set_allocator(c10::GetAllocator(c10::kCPU));
  impl.set_resizable(true);
}

PagedStorage::PagedStorage(const c10::Storage& storage, c10::VariableVersion version,
                           ManagedDevice& device)
    : device_(device),
      weak_(storage.getWeakStorageImpl()),
      bytes_(static_cast<std::int64_t>(storage.nbytes())),
      context_(data().get_context()),
      version_(std::move(version)),
      outside_(OutsideUse::claim(identity(), device.home_stream())) {
  if (is_outside_torch(storage) && !is_at_home(storage)) {
    const auto owner = std::make_shared<c10::DataPtr>();
    *owner = exchange_data(pointer_to_home({owner, data().get()}, storage.device()));
    device.recount();
  }
  if (!is_at_home(storage)) {
    held_ = storage;
    is_dirty_ = true;
  }
  after_op();
  watch_pointer(*storage.unsafeGetStorageImpl());
}

PagedStorage::~PagedStorage() {
  if (const auto storage = weak_.lock()) stop_watching_pointer(*storage);
  OutsideUse::unclaim(identity());
}

bool PagedStorage::is_possible(const c10::Storage& storage) {
  // Memory that is shared with other processes, or copied on write, has a context of its own.
  const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const bool is_torchs_own = storage.resizable() && data.get() == data.get_context();
  return (is_torchs_own || is_outside_torch(storage) || is_at_home(storage)) &&
         !OutsideUse::is_claimed(storage.unsafeGetStorageImpl());
}

bool PagedStorage::is_paged(const c10::Storage& storage) {
  return is_at_home(storage) || OutsideUse::is_claimed(storage.unsafeGetStorageImpl());
}

c10::DataPtr& PagedStorage::data() const {
  return weak_._unsafe_get_target()->_mutable_data_ptr_no_checks();
}

c10::DataPtr PagedStorage::exchange_data(c10::DataPtr other) {
  context_ = other.get_context();
  // Another thread must never find the storage with no pointer, as it would between two moves.
  c10::DataPtr old(data().get(), data().get_context(), data().get_deleter(), data().device());
  static_cast<void>(data().release_context());
  data() = std::move(other);
  return old;
}

runtime::HostBlock PagedStorage::block_at(void* start) const {
  return {{static_cast<std::byte*>(start), static_cast<std::size_t>(bytes_)}};
}

bool PagedStorage::has_fixed_pointer() const {
  return !device_.is_accelerator() && (!held_ || copy_target_);
}

bool PagedStorage::is_lost() const {
  const c10::StorageImpl& storage = *weak_._unsafe_get_target();
  if (held_ ? owner_count(storage, weak_.use_count()) == 1 : weak_.expired()) return true;
  return data().get_context() != context_ || std::cmp_not_equal(storage.nbytes(), bytes_) ||
         (!has_fixed_pointer() && !storage.resizable());
}

/// A second holder of an alias counts only if the pointer is known to have been taken.
bool PagedStorage::has_borrower(bool is_pointer_taken) const {
  return has_live_export(identity()) ||
         (is_pointer_taken && std::ranges::any_of(aliases_, has_second_holder));
}

void PagedStorage::drop_weak_reference(const at::Tensor& alias) {
  std::erase(aliases_, WeakTensor(alias.getIntrusivePtr()));
}

void PagedStorage::note_alias(const at::Tensor& alias) {
  std::erase_if(aliases_, [](const WeakTensor& weak) { return weak.expired(); });
  aliases_.emplace_back(alias.getIntrusivePtr());
}

void PagedStorage::start_fetch(c10::Storage target, runtime::TransferBackend& transfer) {
  c10::Storage storage(weak_.lock());
  if (!storage) return;
  home_ = home_of(storage);
  try {
    copy_ = transfer.copy_in(target.mutable_data(), block_at(home_.get()));
  } catch (...) {
    home_.reset();
    throw;
  }
  held_ = std::move(storage);
  copy_target_ = std::move(target);
  is_arriving_ = true;
}

void PagedStorage::finish_fetch() {
  try {
    std::exchange(copy_, nullptr)->await();
  } catch (...) {
    cancel_fetch();
    throw;
  }
  is_arriving_ = false;
  if (has_fixed_pointer()) return;
  const auto move = [&] {
    const c10::Storage target = std::exchange(copy_target_, {});
    exchange_data(target.set_data_ptr({nullptr, target.device()}));
  };
  if (!outside_->move_if_unused(device_.home_stream(), move)) cancel_fetch();
}

void PagedStorage::cancel_fetch() {
  copy_.reset();
  is_arriving_ = false;
  copy_target_ = {};
  home_.reset();
  held_ = {};
}

void PagedStorage::start_write_back(Home home, runtime::TransferBackend& transfer) {
  if (!home_) home_ = std::move(home);
  // With a fixed pointer the home has the current bytes, so the copy goes the other way.
  auto* const target = has_fixed_pointer() ? copy_target_.mutable_data() : home_.get();
  copy_ = transfer.copy_out(data().get(), block_at(target));
  is_dirty_ = false;
}

void PagedStorage::finish_write_back() {
  if (!copy_) return;
  is_dirty_ = true;
  std::exchange(copy_, nullptr)->await();
  is_dirty_ = false;
}

bool PagedStorage::leave() {
  c10::DataPtr freed_after_the_move;
  const auto move = [&] {
    // Torch 2.11 would not have told of a write through a pointer since the copy began.
    if (!kNoticesPointers && !device_.is_accelerator())
      std::memcpy(home_.get(), data().get(), bytes_);
    freed_after_the_move = exchange_data(pointer_to_home(home_, held_.device()));
  };
  if (!has_fixed_pointer() && !outside_->move_if_unused(device_.home_stream(), move)) return false;
  cancel_fetch();
  return true;
}

void PagedStorage::give_up_home() {
  before_write();
  home_.reset();
}

void PagedStorage::before_write() {
  if (!held_) return;
  if (is_arriving_) return cancel_fetch();
  copy_.reset();
  is_dirty_ = true;
}

void PagedStorage::after_op() {
  if (version_.enabled()) known_version_ = version_.current_version();
}

bool PagedStorage::notice_raw_access() {
  const auto storage = weak_.lock();
  if (!storage) return false;
  const OutsideUse::News news = outside_->take_news();
  if (news.is_unordered) device_.synchronize();
  const bool has_hook_run = kNoticesPointers && !is_pointer_untaken(*storage);
  if (has_hook_run) watch_pointer(*storage);
  const bool is_pointer_taken = (has_hook_run || news.is_pointer_taken) && !has_fixed_pointer();
  // Whoever had it lent may have written it.
  const bool was_lent = was_lent_;
  was_lent_ = has_borrower(was_lent || is_pointer_taken);
  if (is_pointer_taken || was_lent || was_lent_ || news.is_written ||
      (version_.enabled() && version_.current_version() != known_version_)) {
    after_op();
    before_write();
  }
  return is_pointer_taken;
}

}  // namespace ebbtide::torch_ext

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "torch_ext/device/managed_device.h"
#include "torch_ext/state/outside_use.h"
#include "torch_ext/state/state_homes.h"

namespace ebbtide::torch_ext {

/// What torch.load makes on the CPU is marked as not torch's own, which would keep it from moving.
/// This takes the mark off. `callers_references` are those of the caller's that are no tensor's.
void own_if_loaded(const c10::Storage& storage, std::size_t callers_references);

/// A storage of the program's whose bytes move between the device and a home on the host. At every
/// moment, and after any failure, it points at bytes that are whole and current. So a reader that
/// Ebbtide does not see needs nothing from it.
///
/// On the CPU, any thread can keep a pointer and read through it, as safetensors does. So there a
/// storage moves once, and then points at its home for good. The device's memory is still allocated
/// and the copies still run, since the CPU only simulates a card.
class PagedStorage {
 public:
  /// `version` tells of writes by other threads. It may be disabled.
  PagedStorage(const c10::Storage& storage, c10::VariableVersion version, ManagedDevice& device);
  PagedStorage(const PagedStorage&) = delete;
  PagedStorage& operator=(const PagedStorage&) = delete;
  ~PagedStorage();

  /// Whether a storage could be one, and is none yet.
  static bool is_possible(const c10::Storage& storage);
  /// Whether it is one, of any runtime, or has been left at its home.
  static bool is_paged(const c10::Storage& storage);

  [[nodiscard]] const void* identity() const { return weak_._unsafe_get_target(); }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// It takes device memory: it is there, or on its way. The storage is kept alive meanwhile.
  [[nodiscard]] bool is_on_device() const { return static_cast<bool>(held_); }
  [[nodiscard]] bool is_arriving() const { return is_arriving_; }
  [[nodiscard]] bool has_home() const { return home_ != nullptr; }
  /// Its home is out of date, and no copy is under way to mend that.
  [[nodiscard]] bool is_dirty() const { return is_dirty_; }
  /// The program has dropped it, resized it, or shared its memory with code outside torch.
  [[nodiscard]] bool is_lost() const;
  /// DLPack, or the like, has the pointer of an alias, so it stays where it is.
  [[nodiscard]] bool is_lent() const { return has_borrower(was_lent_); }
  /// It points at its home, on the CPU, and always will.
  [[nodiscard]] bool has_fixed_pointer() const;
  /// The storage that has its device memory.
  [[nodiscard]] const c10::Storage& device_storage() const {
    return copy_target_ ? copy_target_ : held_;
  }

  // The four that start or end a copy throw std::runtime_error if that fails.

  /// Starts the copy into `target`, which is new and of its size.
  void start_fetch(c10::Storage target, runtime::TransferBackend& transfer);
  /// It stays at home after all if another thread is using it there.
  void finish_fetch();
  void cancel_fetch();
  /// Starts the copy to its home. It takes `home` only if it has none.
  void start_write_back(Home home, runtime::TransferBackend& transfer);
  void finish_write_back();
  /// It must be clean. Returns false, and stays, if another thread has used it meanwhile.
  bool leave();
  void wait_for_outside_ops() { outside_->wait_for_ops(); }
  void give_up_home();

  /// For exports that go round alias_for_export. A tensor that needs gradients is detached first,
  /// and the export holds the alias.
  void note_alias(const at::Tensor& alias);
  void drop_weak_reference(const at::Tensor& alias);
  /// An op is about to write it.
  void before_write();
  /// Afterwards, what ops have done with it counts as seen.
  void after_op();
  /// If anything but an op of the runtime's may have written it since the last call, it becomes
  /// dirty, or stops arriving. Returns whether its pointer has been taken.
  bool notice_raw_access();

 private:
  [[nodiscard]] bool has_borrower(bool is_pointer_taken) const;
  [[nodiscard]] c10::DataPtr& data() const;
  [[nodiscard]] runtime::HostBlock block_at(void* start) const;
  c10::DataPtr exchange_data(c10::DataPtr other);

  ManagedDevice& device_;
  WeakStorage weak_;
  c10::Storage held_;
  /// Device memory that has been fetched into, and that the storage does not point at.
  c10::Storage copy_target_;
  bool is_arriving_ = false;
  std::int64_t bytes_;
  /// Of the pointer that the storage should have.
  const void* context_;
  c10::VariableVersion version_;
  std::uint32_t known_version_ = 0;
  std::shared_ptr<OutsideUse> outside_;
  std::vector<WeakTensor> aliases_;
  /// As of the last call of notice_raw_access.
  bool was_lent_ = false;
  /// Null while it is away: then the storage alone keeps its home, which so goes when it does.
  Home home_;
  bool is_dirty_ = false;
  /// Last, so that it ends before either of its ends does.
  std::unique_ptr<runtime::Copy> copy_;
};

}  // namespace ebbtide::torch_ext

// What torch lets a library do about readers that take a storage's pointer without any op.
#pragma once

#include <c10/core/Storage.h>

#include <string>

namespace ebbtide::torch_ext {

/// From now on, asking the storage for its pointer throws c10::Error with this message.
inline void refuse_pointer(c10::StorageImpl& storage, std::string message) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}
void allow_pointer(c10::StorageImpl& storage);

template <typename Storage>
concept HasPointerHook = requires(Storage& storage) {
  storage.has_materializer();
};

/// Whether this torch tells when a storage's pointer is taken, as by data_ptr() and DLPack. If not,
/// the functions below do nothing, and is_pointer_untaken is only a guess.
inline constexpr bool kNoticesPointers = HasPointerHook<c10::StorageImpl>;

/// Returns false for a storage that cannot be watched, such as one that is copied on write.
bool watch_pointer(c10::StorageImpl& storage);
void stop_watching_pointer(c10::StorageImpl& storage);
/// It is watched, and nothing has taken its pointer apart from what was excused.
bool is_pointer_untaken(c10::StorageImpl& storage);

/// While this is on, the thread's pointers are taken by kernels, which do not keep them.
void excuse_pointers(bool is_on);
bool are_pointers_excused();

}  // namespace ebbtide::torch_ext

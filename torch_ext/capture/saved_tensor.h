#pragma once

#include <c10/util/SmallVector.h>

#include "torch_ext/step/session.h"
#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {

class SavedTensor;

/// From then on, what autograd saves during a step is the session's to move. Call it once.
void install_saved_tensor_hooks();

/// Autograd saves an op's outputs before the op returns, when they are no values yet. While one of
/// these is alive, this thread's saves wait in it.
class DeferredSaves {
 public:
  /// The pointer must outlive it.
  explicit DeferredSaves(const std::shared_ptr<Session>& session);
  DeferredSaves(const DeferredSaves&) = delete;
  DeferredSaves& operator=(const DeferredSaves&) = delete;
  /// Saves that were not handed over stay where they are.
  ~DeferredSaves();

  // Both need the session's lock.

  /// For an op that has written `original` in place, once its results are values. Where backward
  /// needs the old contents, autograd has saved a clone of them, which is the only tensor that it
  /// saves and that is neither argument nor result. Returns null if there is none.
  [[nodiscard]] const at::Tensor* find_clone_of(const at::Tensor& original) const;
  void hand_over();

 private:
  friend class SavedTensor;

  const std::shared_ptr<Session>& session_;
  DeferredSaves* outer_;
  c10::SmallVector<SavedTensor*, 6> saves_;
};

/// Returns an entry for each tensor that the thread gets back from a session during `unpack`.
std::vector<SavedObject> list_unpacked_tensors(c10::function_ref<void()> unpack);

/// `tensor.data = data` is about to run. Autograd would see that in a saved input.
void rebind_saves(Session& session, const at::Tensor& tensor, const at::Tensor& data);

}  // namespace ebbtide::torch_ext

#include "torch_ext/api/program_events.h"

#include "torch_ext/capture/gathered_weights.h"
#include "torch_ext/capture/saved_tensor.h"
#include "torch_ext/device/exports.h"
#include "torch_ext/state/outside_use.h"
#include "torch_ext/step/thread_state.h"

namespace ebbtide::torch_ext {

void enter_sharded_module(c10::ArrayRef<at::Tensor> weights) {
  GatheredWeights::enter(weights);
}

void leave_sharded_module(c10::ArrayRef<at::Tensor> outputs) {
  GatheredWeights::leave(outputs);
}

std::int64_t outside_save_count() {
  return WrappedModels::outside_save_count;
}

std::vector<SavedObject> list_unpacked(c10::function_ref<void()> unpack) {
  return list_unpacked_tensors(unpack);
}

void note_pointer_taken(const at::Tensor& tensor) {
  OutsideUse::note_pointer(tensor);
}

at::Tensor before_export(const at::Tensor& tensor) {
  if (!is_plain(tensor)) return tensor;
  at::Tensor alias = alias_for_export(tensor);
  OutsideUse::note_pointer(alias);
  return alias;
}

bool is_thread_at_rest() {
  const ThreadState* thread = ThreadState::find();
  return Session::Lock::innermost() == nullptr && !is_in_backward() &&
         (thread == nullptr || thread->scope == nullptr);
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/step/state_finder.h"

#include <c10/core/GradMode.h>

namespace ebbtide::torch_ext {

void StateFinder::observe(c10::ArrayRef<at::Tensor> arguments, c10::ArrayRef<at::Tensor> written) {
  if (c10::GradMode::is_enabled()) {
    if (has_seen_update_) stop();
    return;
  }
  constexpr std::size_t kMostStatesPerWeight = 16;
  for (const at::Tensor& target : written) {
    if (!holdings_.manages(target)) continue;
    if (!target.requires_grad()) {
      if (recently_written_.size() == kMostStatesPerWeight)
        recently_written_.erase(recently_written_.begin());
      recently_written_.push_back(target.storage().getWeakStorageImpl());
      continue;
    }
    if (holdings_.is_weight(identity_of(target)) && holdings_.manages(target.grad())) {
      has_seen_update_ = true;
      for (const at::Tensor& argument : arguments) {
        if (holdings_.manages(argument))
          recently_written_.push_back(argument.storage().getWeakStorageImpl());
      }
      for (const WeakStorage& candidate : recently_written_) {
        const auto storage = candidate.lock();
        if (storage && storage->nbytes() == target.nbytes() &&
            !holdings_.is_weight(storage.get()) && storage.get() != identity_of(target.grad())) {
          holdings_.add_state(candidate);
        }
      }
    }
    recently_written_.clear();
  }
}

void StateFinder::stop() {
  recently_written_.clear();
  is_watching_ = has_seen_update_ = false;
}

}  // namespace ebbtide::torch_ext

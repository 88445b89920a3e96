#pragma once

#include <c10/util/SmallVector.h>

#include "torch_ext/capture/save_interception.h"

namespace ebbtide::torch_ext {

/// Autograd saves an op's inputs before its kernel runs, so an op that runs out of memory and is
/// run again saves them again. The user's hooks must not see that: torch.utils.checkpoint knows a
/// tensor by the number of saves before it. While one of these is alive, a later attempt takes over
/// what an earlier one has packed.
class RetriedSaves {
 public:
  RetriedSaves();
  RetriedSaves(const RetriedSaves&) = delete;
  RetriedSaves& operator=(const RetriedSaves&) = delete;
  ~RetriedSaves();

  void begin_attempt() { taken_count_ = 0; }

  /// Whether this thread is in an op that may be run again, under hooks of the user's.
  static bool concern_next_save();
  /// Returns hooks that behave as the user's, and pack once in all attempts.
  static Hooks packing_once(Hooks users);

 private:
  class OnceHooks;

  RetriedSaves* outer_;
  c10::SmallVector<std::shared_ptr<torch::autograd::SavedVariableHooks>, 4> packed_;
  std::size_t taken_count_ = 0;
};

}  // namespace ebbtide::torch_ext

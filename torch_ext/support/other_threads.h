#pragma once

#include <cstdint>

#include "torch_ext/support/op_observer.h"

namespace ebbtide::torch_ext {

/// While one exists, the ops of threads that take part in no step are counted. The capture does not
/// see those, and they may be reading any tensor that the program has given them.
class OtherThreads {
 public:
  OtherThreads();

  /// Waits for the ops that are running now. Returns false if one takes too long.
  [[nodiscard]] static bool wait_for_running_ops();
  /// Whether any op has begun since the last call, or since this was made.
  bool have_run_ops();

 private:
  static std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& op);

  OpObserver<&begin_op, false> observer_;
  std::uint64_t known_op_count_;
};

}  // namespace ebbtide::torch_ext

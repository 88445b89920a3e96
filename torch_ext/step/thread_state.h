#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <mutex>

#include "torch_ext/step/session.h"

namespace ebbtide::torch_ext {

class Scope;

/// The sessions that watch one thread's ops. Autograd's device threads borrow it in backward.
class ThreadState {
 public:
  using Sessions = c10::SmallVector<std::shared_ptr<Session>, 2>;

  /// This thread's, or that of the thread whose graph it is running; null if it has never had one.
  static ThreadState* find();
  static ThreadState& find_or_make();

  /// Ends steps that are over, and returns the sessions that still watch. The last of them is the
  /// one that was entered or unpacked from last; it alone records ops and takes saves.
  Sessions settle();
  void make_current(const std::shared_ptr<Session>& session);
  /// Evicts from the sessions that share the asker's accelerator.
  bool shed_for(const Session* asker, std::int64_t bytes);

  /// The outermost open scope. Only the thread that runs the forward touches it.
  Scope* scope = nullptr;

 private:
  bool is_busy();

  std::mutex mutex_;
  Sessions sessions_;
};

}  // namespace ebbtide::torch_ext

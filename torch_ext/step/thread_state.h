#pragma once

#include <c10/util/SmallVector.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "torch_ext/step/session.h"
#include "torch_ext/support/open_scope.h"

namespace ebbtide::torch_ext {

/// The sessions that see one thread's ops. Autograd's device threads borrow it in backward.
class ThreadState : public std::enable_shared_from_this<ThreadState> {
 public:
  using Sessions = c10::SmallVector<std::shared_ptr<Session>, 2>;

  /// A session holds tensors, and a thread may end after the interpreter and the device's allocator
  /// have, as autograd's do. So it leaves its sessions behind.
  ~ThreadState();
  /// The same for a scope that such a thread has not left.
  static void leave_behind(std::unique_ptr<OpenScope> scope);
  /// Call it only where the program is sure to be running still.
  static void release_left_behind();

  /// This thread's, or that of the thread whose graph it is running; null if it has never had one.
  static ThreadState* find();
  static ThreadState& find_or_make();
  /// The session that records this thread's ops and takes its saves; null between steps.
  static std::shared_ptr<Session> session_in_step();

  /// Ends steps that are over, and returns the sessions that are still active. The last of them is
  /// the one that was entered or unpacked from last; it alone records ops and takes saves.
  Sessions settle();
  void make_current(const std::shared_ptr<Session>& session);
  /// Evicts from the sessions that share the asker's accelerator.
  bool evict_for(const Session* asker, std::int64_t bytes);

  /// The outermost open scope. Only the thread that runs the forward touches it.
  OpenScope* scope = nullptr;

 private:
  [[nodiscard]] bool is_busy() const { return scope != nullptr || newest_ != nullptr; }

  std::mutex mutex_;
  Sessions sessions_;
  /// The last of the sessions, to compare with without the lock.
  std::atomic<const Session*> newest_ = nullptr;
};

}  // namespace ebbtide::torch_ext

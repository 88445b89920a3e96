#pragma once

#include <c10/util/SmallVector.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "torch_ext/step/session.h"

namespace ebbtide::torch_ext {

/// A call into a wrapped model, or the body of Runtime::step().
class OpenScope {
 public:
  /// Opens the step, if these arguments of an op are enough to tell which device it is on.
  virtual void open_for(c10::ArrayRef<at::Tensor> tensors) = 0;

  /// It has not opened or joined a step yet.
  bool is_pending = true;

 protected:
  virtual ~OpenScope() = default;
};

/// The sessions that see one thread's ops. Autograd's device threads borrow it in backward.
class ThreadState : public std::enable_shared_from_this<ThreadState> {
 public:
  using Sessions = c10::SmallVector<std::shared_ptr<Session>, 2>;

  /// An active session holds the program's tensors, and freeing those may call into an interpreter
  /// that is shutting down. So a thread that ends leaves such sessions behind.
  ~ThreadState();
  /// Call it only where the program is sure to be running still.
  static void release_left_behind();

  /// This thread's, or that of the thread whose graph it is running; null if it has never had one.
  static ThreadState* find();
  static ThreadState& find_or_make();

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

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "torch_ext/support/op_observer.h"

namespace ebbtide::torch_ext {

/// What is done with a storage of state that the capture does not see: ops of other threads, such
/// as one that saves a checkpoint, and pointers that the language reports. Any thread may use it.
class OutsideUse {
 public:
  /// Since the last call of take_news.
  struct News {
    [[nodiscard]] bool is_empty() const {
      return !is_written && !is_pointer_taken && !is_unordered;
    }

    bool is_written = false;
    bool is_pointer_taken = false;
    /// An op has used it on another stream than the one on which it moves.
    bool is_unordered = false;
  };

  /// A storage is claimed while a runtime moves it, on `stream`. No other runtime may.
  static std::shared_ptr<OutsideUse> claim(const void* identity, std::optional<c10::Stream> stream);
  static bool is_claimed(const void* identity);
  static void unclaim(const void* identity);

  /// For a torch that does not tell when a pointer is taken.
  static void note_pointer(const at::Tensor& tensor);

  static std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& op);
  /// Ops are noted while one of these exists.
  using Observer = OpObserver<&begin_op, true>;

  News take_news();
  /// Runs `move`, which changes the storage's pointer, unless an op is using it or there is news.
  /// Later ops come after all that `stream` has been given. Returns whether it has.
  bool move_if_unused(std::optional<c10::Stream> stream, c10::function_ref<void()> move);
  /// Waits for the ops that are using it, but not for ever: one may be waiting for this thread.
  void wait_for_ops();

 private:
  class RunningOp;

  std::mutex mutex_;
  std::condition_variable op_ended_;
  int running_op_count_ = 0;
  News news_;
  std::optional<c10::Stream> stream_;
};

}  // namespace ebbtide::torch_ext

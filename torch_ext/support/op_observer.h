#pragma once

#include <ATen/record_function.h>

#include <mutex>

#include "torch_ext/support/per_process.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {

/// While one exists, `kStart` is called as an op begins that the capture does not see, because its
/// thread takes part in no step. What it returns is destroyed as the op ends.
template <at::RecordFunctionCallback::StartCallback kStart, bool kNeedsInputs>
class OpObserver {
 public:
  OpObserver() {
    const std::lock_guard lock(shared().mutex);
    if (shared().user_count++ > 0) return;
    shared().handle = at::addGlobalCallback(at::RecordFunctionCallback(&start)
                                                .needsInputs(kNeedsInputs)
                                                .scopes({at::RecordScope::FUNCTION}));
  }
  OpObserver(const OpObserver&) = delete;
  OpObserver& operator=(const OpObserver&) = delete;

  ~OpObserver() {
    const std::lock_guard lock(shared().mutex);
    if (--shared().user_count == 0) at::removeCallback(shared().handle);
  }

 private:
  struct Shared {
    std::mutex mutex;
    int user_count = 0;
    at::CallbackHandle handle = 0;
  };

  static std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& op) {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    return keys.included_.has(kCaptureKey) || keys.excluded_.has(kCaptureKey) ? nullptr
                                                                              : kStart(op);
  }

  static Shared& shared() { return per_process<Shared>(); }
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <pthread.h>

namespace ebbtide::torch_ext {

/// The process's one T, which is never destroyed. Its `mutex` is held across a fork, so the child
/// finds it whole and unlocked.
template <typename T>
T& per_process() {
  static T* const instance = [] {
    const auto unlock = [] { per_process<T>().mutex.unlock(); };
    pthread_atfork([] { per_process<T>().mutex.lock(); }, unlock, unlock);
    return new T;
  }();
  return *instance;
}

}  // namespace ebbtide::torch_ext

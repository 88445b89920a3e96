#pragma once

#include <pthread.h>

namespace ebbtide::torch_ext {

/// Rises in a forked child, which must leave alone all that was made before the fork: the threads
/// that would finish its copies and release its locks are not there.
inline int fork_count() {
  static int count = [] {
    pthread_atfork(nullptr, nullptr, [] { ++count; });
    return 0;
  }();
  return count;
}

}  // namespace ebbtide::torch_ext

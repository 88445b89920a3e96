#pragma once

#include <utility>

namespace ebbtide::torch_ext {

/// A thread_local T that stays usable in exit handlers and static destructors, which run after the
/// thread's own objects are gone. One that is made as late as that is never destroyed.
template <typename T>
class PerThread {
 public:
  /// Null if this thread has none now.
  static T* find() { return instance_; }
  static T& find_or_make() { return instance_ != nullptr ? *instance_ : make(); }

 private:
  struct Owner {
    ~Owner() { delete std::exchange(instance_, nullptr); }
  };

  static T& make() {
    [[maybe_unused]] thread_local const Owner owner;
    return *(instance_ = new T);
  }

  static inline thread_local T* instance_ = nullptr;
};

}  // namespace ebbtide::torch_ext

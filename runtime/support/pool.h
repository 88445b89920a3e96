#pragma once

#include <boost/pool/pool.hpp>
#include <memory>
#include <new>
#include <utility>

namespace ebbtide::runtime {

/// Gives an object back to its pool, or deletes it if it came from `new`.
class PoolDeleter {
 public:
  PoolDeleter() = default;
  explicit PoolDeleter(boost::pool<>& pool) : pool_(&pool) {}
  template <typename Object>
  PoolDeleter(std::default_delete<Object> /*tag*/) {}  // NOLINT(google-explicit-constructor)

  template <typename Object>
  void operator()(Object* object) const {
    if (pool_ == nullptr) return delete object;
    std::destroy_at(object);
    pool_->free(object);
  }

 private:
  boost::pool<>* pool_ = nullptr;
};

/// It may point to the object's first base class, if that has a virtual destructor.
template <typename Object>
using Pooled = std::unique_ptr<Object, PoolDeleter>;

/// Reuses the memory of one step's bookkeeping in the next, so that a warm step calls no malloc.
/// It must outlive its objects, and is not thread-safe.
template <typename Object>
class Pool {
 public:
  template <typename... Arguments>
  Pooled<Object> make(Arguments&&... arguments) {
#ifdef __SANITIZE_ADDRESS__
    // A pool would hide a use after free.
    return std::make_unique<Object>(std::forward<Arguments>(arguments)...);
#else
    void* memory = blocks_.malloc();
    if (memory == nullptr) throw std::bad_alloc();
    // Without arguments, parentheses would also zero the inline storage of small vectors.
    if constexpr (sizeof...(Arguments) == 0) {
      return {new (memory) Object, PoolDeleter(blocks_)};
    } else {
      return {new (memory) Object(std::forward<Arguments>(arguments)...), PoolDeleter(blocks_)};
    }
#endif
  }

 private:
  static constexpr std::size_t kFirstObjects = 32;
  static constexpr std::size_t kMostObjectsAtOnce = 1024;

  boost::pool<> blocks_{sizeof(Object), kFirstObjects, kMostObjectsAtOnce};
};

}  // namespace ebbtide::runtime

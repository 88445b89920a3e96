// Sets of values that allocate nothing for each member.
#pragma once

#include <boost/intrusive/unordered_set.hpp>
#include <cstdint>
#include <vector>

#include "runtime/support/hash.h"
#include "runtime/values/value.h"

namespace ebbtide::runtime {

/// An unordered set with constant-time changes; each value knows its own place in it.
template <std::int32_t Value::*kIndex>
class ValueList {
 public:
  void set(Value& value, bool is_member) {
    std::int32_t& index = value.*kIndex;
    if (is_member == (index >= 0)) return;
    if (is_member) {
      index = static_cast<std::int32_t>(values_.size());
      values_.push_back(&value);
      return;
    }
    values_[index] = values_.back();
    values_[index]->*kIndex = index;
    values_.pop_back();
    index = -1;
  }
  [[nodiscard]] const std::vector<Value*>& values() const { return values_; }

 private:
  std::vector<Value*> values_;
};

/// The values on the device, by Value::identity.
class ValueIndex {
 public:
  [[nodiscard]] Value* find(const void* identity) {
    const auto found = values_.find(identity);
    return found == values_.end() ? nullptr : &*found;
  }

  /// No member may have its identity.
  void insert(Value& value) {
    if (values_.size() * kBucketsPerValue >= buckets_.size()) {
      std::vector<Set::bucket_type> larger(4 * buckets_.size());
      values_.rehash({larger.data(), larger.size()});
      buckets_ = std::move(larger);
    }
    values_.insert(value);
  }

  void erase(Value& value) { values_.erase(values_.iterator_to(value)); }

 private:
  struct Identity {
    using type = const void*;
    const void* operator()(const Value& value) const { return value.identity; }
  };
  struct Hash {
    std::size_t operator()(const void* identity) const {
      return mix(0, reinterpret_cast<std::uintptr_t>(identity));
    }
  };
  using Set = boost::intrusive::unordered_multiset<
      Value, boost::intrusive::member_hook<Value, decltype(Value::index_hook), &Value::index_hook>,
      boost::intrusive::key_of_value<Identity>, boost::intrusive::hash<Hash>,
      boost::intrusive::power_2_buckets<true>>;

  // A collision reads another value, which is seldom in the processor's cache.
  static constexpr std::size_t kBucketsPerValue = 2;

  std::vector<Set::bucket_type> buckets_ = std::vector<Set::bucket_type>(256);
  Set values_{Set::bucket_traits(buckets_.data(), buckets_.size())};
};

}  // namespace ebbtide::runtime

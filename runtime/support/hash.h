#pragma once

#include <cstdint>

namespace ebbtide::runtime {

/// Folds a number into a running hash; the order matters.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t number) {
  hash = (hash ^ number) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

}  // namespace ebbtide::runtime

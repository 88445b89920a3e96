#pragma once

#include <c10/core/Allocator.h>

#include <cstdint>
#include <unordered_map>
#include <unordered_set>

#include "torch_ext/device/managed_device.h"

namespace ebbtide::torch_ext {

/// How much memory an op on an accelerator will take, from what its like took before.
class OpForecast {
 public:
  using Stat = c10::CachingAllocator::Stat;

  explicit OpForecast(c10::Device device) : device_(device) {}

  /// Call it before each op that is to be measured. See BlockRounding for `rounding_share`.
  OpExpectation expect(const OpSite& site, double rounding_share);
  /// Takes the allocator's figures from before and after that op. Returns the most that the op
  /// added.
  std::int64_t learn(const Stat& before, const Stat& after, std::int64_t output_bytes);

  /// Of the last op.
  [[nodiscard]] std::int64_t input_bytes() const { return input_bytes_; }
  /// cuBLAS may take a workspace for each thread, and replays run on backward's. Each op gets room
  /// for one the first time that a thread asks.
  std::int64_t replay_start_up_bytes(const OpTraits& traits);

 private:
  void describe(const c10::IValue& argument);

  c10::Device device_;
  std::unordered_map<std::uint64_t, OpExpectation> known_ops_;
  std::unordered_set<std::uint64_t> replayed_;
  /// Of the last op, with its shapes.
  std::uint64_t op_key_ = 0;
  std::int64_t input_bytes_ = 0;
  /// Its size follows the data, or it tries out algorithms in whatever memory is free.
  bool is_erratic_ = false;
};

}  // namespace ebbtide::torch_ext

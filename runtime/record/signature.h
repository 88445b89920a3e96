// What two steps are compared by.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "planner/graph.h"

namespace ebbtide::runtime {

/// What is known of an op before it runs, sizes apart.
struct OpIdentity {
  /// Stands for the kind of op, and for the types and modes that it is called with.
  std::uint64_t key = 0;
  /// The values that it reads, and then those that it writes.
  std::span<const planner::ValueId> operands;

  bool operator==(const OpIdentity& other) const {
    return key == other.key && std::ranges::equal(operands, other.operands);
  }
};

struct OpSignature {
  std::uint64_t key = 0;
  std::int64_t output_bytes = 0;
  /// Of this op and all before it.
  std::int64_t total_output_bytes = 0;
  /// See OpCall::argument_size.
  float argument_size = 0;
  /// Where its operands lie in Signature::operands.
  std::int32_t first_operand = 0;
  std::int32_t operand_count = 0;
  /// How many values the graph has once the op has run.
  planner::ValueId value_count = 0;
  /// A write that no op announced has touched what this op reads or makes, so it is not replayed.
  bool is_distrusted = false;
};

struct Signature {
  std::vector<OpSignature> ops;
  std::vector<planner::ValueId> operands;

  [[nodiscard]] planner::OpId op_count() const { return static_cast<planner::OpId>(ops.size()); }
  [[nodiscard]] OpIdentity identity(planner::OpId op) const {
    return {ops[op].key, std::span(operands).subspan(ops[op].first_operand, ops[op].operand_count)};
  }
  [[nodiscard]] bool has_op(planner::OpId op, const OpIdentity& wanted) const {
    return op < op_count() && identity(op) == wanted;
  }
};

/// Whether a plan for a step with `known` outputs so far is worth following with `seen` ones. One
/// for a much larger step evicts more than it needs to.
inline bool is_close_in_size(const OpSignature& known, const OpSignature& seen) {
  constexpr double kLargestUsefulRatio = 1.12;
  return static_cast<double>(known.total_output_bytes) <=
         kLargestUsefulRatio * static_cast<double>(seen.total_output_bytes);
}

}  // namespace ebbtide::runtime

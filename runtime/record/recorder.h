#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "planner/graph.h"
#include "runtime/values/residency.h"

namespace ebbtide::runtime {

/// The pseudo-op at which backward asks for a saved value.
inline constexpr std::string_view kUnpackName = "unpack";

/// What two steps are compared by, op by op.
struct OpSignature {
  /// Of the op and the values that it touches, sizes apart.
  std::uint64_t hash = 0;
  std::int64_t output_bytes = 0;
  /// In the graph, once the op has run.
  planner::ValueId value_count = 0;
  /// A write that no op announced was seen to touch what this op reads or makes.
  bool is_distrusted = false;
};

struct Recording {
  planner::Graph graph;
  std::vector<OpSignature> signatures;
  /// One for each op, and for each value.
  std::vector<OpDetail> op_details;
  std::vector<ValueDetail> value_details;
  /// Memory in use when the step opened.
  std::int64_t opening_bytes = 0;
};

/// Writes down a step as a graph. Outside a step, and for values that it has not met, it does
/// nothing.
class Recorder {
 public:
  explicit Recorder(Residency& residency);

  void begin(std::int64_t opening_bytes);
  /// `weight_bytes` is what it would cost to keep the weights as they are past the step.
  Recording finish(std::int64_t weight_bytes);
  [[nodiscard]] bool is_recording() const { return is_recording_; }

  [[nodiscard]] planner::OpId op_count() const { return recording_.graph.op_count(); }
  [[nodiscard]] const OpSignature& last_signature() const { return recording_.signatures.back(); }
  /// Null for an id that this step has not reached.
  [[nodiscard]] Value* value(planner::ValueId id) const;
  /// Null if the op has no recipe (any more).
  [[nodiscard]] Recipe* recipe(planner::OpId op) const;
  [[nodiscard]] const planner::ValueIds& outputs(planner::OpId op) const {
    return recording_.graph.ops[op].outputs;
  }

  /// The program has the value for the next op.
  void meet(Value& value);
  /// See Engine::note_late_bytes.
  void note_late_bytes(std::int64_t bytes, std::int64_t remembered_bytes);

  /// A pseudo-op by which the size of one of the step's inputs joins its signature.
  void add_input_size(std::uint64_t hash, std::int64_t bytes, std::int64_t background_bytes);
  void begin_op(std::string_view name, std::uint64_t hash, std::int64_t background_bytes);
  void note_overwrite(const Value& value);
  void add_output(Value& value);
  /// The op's `outputs` could be made again from its `inputs`.
  void note_replayable(const Values& inputs, const Values& outputs);
  /// `rise_bytes` is the most that the op added to memory, overwritten values counted as freed.
  void end_op(double seconds, std::int64_t rise_bytes, bool is_distrusted, const OpDetail& detail);
  /// The most memory in use during the last op, had nothing been evicted meanwhile.
  [[nodiscard]] std::int64_t last_level_bytes() const;

  void note_released(const Value& value);
  void note_unsaved(const Value& value);
  void forbid_replay(const Value& value);
  /// Neither the op that made the value nor those that have read it may be replayed.
  void distrust(const Value& value);
  /// The second value takes the first one's place in the graph.
  void rename(Value& from, Value& to);

 private:
  static constexpr planner::OpId kStillOpen = -2;

  void add_value(Value& value, planner::OpId producer, planner::OpId first);
  void distrust_op(planner::OpId op);
  [[nodiscard]] planner::Value* find(const Value& value);

  Residency& residency_;
  bool is_recording_ = false;
  Recording recording_;
  std::vector<Value*> values_;
  std::size_t last_op_count_ = 0;
  std::size_t last_value_count_ = 0;
  /// Before which op, and how much.
  std::vector<std::pair<planner::OpId, std::int64_t>> late_bytes_;
};

}  // namespace ebbtide::runtime

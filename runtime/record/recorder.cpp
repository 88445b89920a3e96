#include "runtime/record/recorder.h"

#include <algorithm>
#include <utility>

namespace ebbtide::runtime {

using planner::kNone;
using planner::OpId;
using planner::ValueId;

Recorder::Recorder(Residency& residency) : residency_(residency) {
  residency.on_release([this](const Value& value) { note_released(value); });
}

void Recorder::begin(std::int64_t opening_bytes) {
  is_recording_ = true;
  recording_.opening_bytes = opening_bytes;
  recording_.graph.ops.reserve(last_op_count_);
  recording_.signatures.reserve(last_op_count_);
  recording_.op_details.reserve(last_op_count_);
  recording_.graph.values.reserve(last_value_count_);
}

Recording Recorder::finish(std::int64_t weight_bytes) {
  planner::Graph& graph = recording_.graph;
  // A value that was met after the last op needs an op to start at.
  const auto starts_late = [&](const planner::Value& v) {
    return v.spans.back().first >= op_count();
  };
  if (std::ranges::any_of(graph.values, starts_late)) {
    graph.ops.push_back({.name = "end"});
    recording_.op_details.emplace_back();
  }
  const OpId last_op = graph.op_count() - 1;
  OpId last_unpack = last_op;
  while (last_unpack > 0 && graph.ops[last_unpack].name != kUnpackName) --last_unpack;
  std::int64_t still_saved_bytes = 0;
  for (const Value* value : values_) {
    if (value->is_saved() && value->recipe != nullptr) still_saved_bytes += value->bytes;
  }
  recording_.value_details.reserve(values_.size());
  for (Value* live : values_) {
    recording_.value_details.push_back(
        {live->shape, live->is_with_program && live->buffer->is_shared()});
    planner::Value& value = graph.values[live->id];
    residency_.set_id(*live, kNone);
    if (value.spans.back().last == kStillOpen) value.spans.back().last = last_op;
    value.placement = live->placement;
    if (!live->is_saved()) continue;
    // An unused branch outlives the step. Dropping it would force the optimizer to keep a copy of
    // the weights that it came from.
    if (still_saved_bytes <= weight_bytes) value.recomputable = false;
    // After backward the runtime keeps recipes valid by itself, whatever is overwritten.
    value.saved_until = value.recomputable ? last_unpack : last_op;
  }
  std::int64_t uncounted_bytes = 0;
  for (OpId op = last_op; op >= 0; --op) {
    for (; !late_bytes_.empty() && late_bytes_.back().first > op; late_bytes_.pop_back()) {
      uncounted_bytes += late_bytes_.back().second;
    }
    graph.ops[op].background_bytes += uncounted_bytes;
  }
  is_recording_ = false;
  last_op_count_ = graph.ops.size();
  last_value_count_ = graph.values.size();
  values_.clear();
  late_bytes_.clear();
  return std::exchange(recording_, {});
}

Value* Recorder::value(ValueId id) const {
  return id < std::ssize(values_) ? values_[id] : nullptr;
}

Recipe* Recorder::recipe(OpId op) const {
  for (const ValueId id : outputs(op)) {
    if (values_[id]->recipe != nullptr) return values_[id]->recipe;
  }
  return nullptr;
}

planner::Value* Recorder::find(const Value& value) {
  return value.id == kNone ? nullptr : &recording_.graph.values[value.id];
}

void Recorder::add_value(Value& value, OpId producer, OpId first) {
  residency_.set_id(value, recording_.graph.value_count());
  values_.push_back(&value);
  recording_.graph.values.push_back(
      {.bytes = value.bytes, .producer = producer, .spans = {{first, kStillOpen}}});
}

void Recorder::meet(Value& value) {
  if (!is_recording_) return;
  if (planner::Value* known = find(value); known == nullptr) {
    add_value(value, kNone, op_count());
  } else if (known->spans.back().last != kStillOpen) {
    known->spans.push_back({op_count(), kStillOpen});
  }
}

void Recorder::note_late_bytes(std::int64_t bytes, std::int64_t remembered_bytes) {
  if (!is_recording_) return;
  late_bytes_.emplace_back(op_count(), bytes);
  recording_.opening_bytes += remembered_bytes;
}

void Recorder::add_input_size(std::uint64_t hash, std::int64_t bytes,
                              std::int64_t background_bytes) {
  begin_op("input", hash, background_bytes);
  end_op(0, 0, false, {});
  recording_.signatures.back().output_bytes = bytes;
}

void Recorder::begin_op(std::string_view name, std::uint64_t hash, std::int64_t background_bytes) {
  recording_.graph.ops.push_back({.name = std::string(name), .background_bytes = background_bytes});
  recording_.signatures.push_back({.hash = hash});
}

void Recorder::note_overwrite(const Value& value) {
  if (planner::Value* known = find(value)) {
    known->overwritten_by = known->spans.back().last = op_count() - 1;
    known->saved_until = kNone;
  }
}

void Recorder::add_output(Value& value) {
  add_value(value, op_count() - 1, op_count() - 1);
  recording_.graph.ops.back().outputs.push_back(value.id);
}

void Recorder::note_replayable(const Values& inputs, const Values& outputs) {
  for (const Value* input : inputs) recording_.graph.ops.back().inputs.push_back(input->id);
  for (const Value* output : outputs) find(*output)->recomputable = true;
}

void Recorder::end_op(double seconds, std::int64_t rise_bytes, bool is_distrusted,
                      const OpDetail& detail) {
  recording_.op_details.push_back(detail);
  planner::Op& op = recording_.graph.ops.back();
  OpSignature& signature = recording_.signatures.back();
  op.seconds = seconds;
  for (const ValueId id : op.outputs) {
    // An output may have grown since it was added.
    recording_.graph.values[id].bytes = values_[id]->bytes;
    signature.output_bytes += values_[id]->bytes;
  }
  op.workspace_bytes = std::max<std::int64_t>(rise_bytes - signature.output_bytes, 0);
  signature.value_count = recording_.graph.value_count();
  signature.is_distrusted = is_distrusted;
}

std::int64_t Recorder::last_level_bytes() const {
  const planner::Op& op = recording_.graph.ops.back();
  return op.background_bytes + residency_.graph_bytes() + op.workspace_bytes;
}

void Recorder::note_released(const Value& value) {
  planner::Value* known = find(value);
  if (known == nullptr || known->spans.back().last != kStillOpen) return;
  known->spans.back().last = std::max(known->spans.back().first, op_count() - 1);
}

void Recorder::note_unsaved(const Value& value) {
  if (planner::Value* known = find(value)) known->saved_until = op_count() - 1;
}

void Recorder::forbid_replay(const Value& value) {
  if (planner::Value* known = find(value)) known->recomputable = false;
}

void Recorder::distrust_op(OpId op) {
  recording_.signatures[op].is_distrusted = true;
  for (const ValueId id : outputs(op)) recording_.graph.values[id].recomputable = false;
}

void Recorder::distrust(const Value& value) {
  if (const planner::Value* known = find(value); known != nullptr && known->producer != kNone) {
    distrust_op(known->producer);
  }
  for (const Recipe* reader : value.readers) {
    for (const Value* output : reader->outputs) {
      const planner::Value* known = output == nullptr ? nullptr : find(*output);
      if (known != nullptr && known->producer != kNone) distrust_op(known->producer);
    }
  }
}

void Recorder::rename(Value& from, Value& to) {
  residency_.set_id(to, from.id);
  residency_.set_id(from, kNone);
  if (to.id != kNone) values_[to.id] = &to;
}

}  // namespace ebbtide::runtime

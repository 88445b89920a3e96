#pragma once

#include <cstdint>

#include "runtime/record/recorder.h"
#include "runtime/values/residency.h"

namespace ebbtide::runtime {

/// Notices writes that no op announced (a Triton kernel, NumPy, another thread), so that a replay
/// never reads changed contents and never stands in for them. The framework's version counters are
/// always compared. Contents are compared for exported values, and for all while learning.
///
/// Each function that returns a value returns the one that the storage holds now: the given one,
/// or a new root if the contents may have changed.
class WriteGuard {
 public:
  WriteGuard(Device& device, Residency& residency, Recorder& recorder,
             std::int64_t backup_allowance_bytes)
      : device_(device),
        residency_(residency),
        recorder_(recorder),
        backup_allowance_bytes_(backup_allowance_bytes) {}

  void begin_step();
  /// No known step is like this one, so contents are compared from here to its end. The values
  /// that count as being with the program must really be so.
  void start_learning();
  /// From now on small roots, such as biases, are backed up, so that a write to one is survived.
  void protect_small_roots() { protects_small_roots_ = true; }
  [[nodiscard]] bool is_learning() const { return is_learning_; }

  /// A replayable op is about to read the value. Those of the op's partial reads that are of this
  /// value are filled in.
  Value& before_read(Value& value, std::span<PartialRead> all_parts);
  /// Any later change to the value's bytes is noticed, if the step is learning.
  void after_write(Value& value);
  /// For a root that outside code can write: a change is noticed and, if the allowance covers a
  /// backup, survived.
  void protect(Value& root);

  Value& verify(Value& value);
  /// Verifies as much of the input as the recipe reads.
  void verify_input(const Recipe& recipe, Value& input);
  /// The program has let go, so nothing can write any more, and the backup is freed.
  Value& verify_released(Value& value);
  /// Verifies every value that the program still has and that some recipe reads.
  void verify_all_inputs();

 private:
  void fingerprint(Value& value);
  void back_up(Value& root);
  [[nodiscard]] bool is_always_protected(const Value& value) const;
  bool needs_whole_comparison(Value& value, const PartialRead& part);
  bool has_changed(Value& value);
  bool has_changed(const PartialRead& part);
  Value& split(Value& value);

  Device& device_;
  Residency& residency_;
  Recorder& recorder_;
  std::int64_t backup_allowance_bytes_;
  std::int64_t backup_bytes_ = 0;
  bool is_learning_ = false;
  bool protects_small_roots_ = false;
};

}  // namespace ebbtide::runtime

#pragma once

#include <cstdint>

#include "runtime/record/recorder.h"
#include "runtime/values/residency.h"

namespace ebbtide::runtime {

/// Notices writes that no op announced (a Triton kernel, NumPy, another thread), so that a replay
/// never reads changed contents and never stands in for them.
class WriteGuard {
 public:
  WriteGuard(Device& device, Residency& residency, Recorder& recorder,
             std::int64_t backup_allowance_bytes)
      : device_(device),
        residency_(residency),
        recorder_(recorder),
        backup_allowance_bytes_(backup_allowance_bytes) {}

  /// From now on any change to the value's bytes is noticed.
  void fingerprint(Value& value);
  /// For a root that outside code can write: a change is noticed and, if the allowance covers a
  /// backup, survived.
  void protect(Value& root);
  /// Returns the value that the storage holds: this one, or a new root if it may have changed.
  Value& verify(Value& value);
  /// The program has let go, so nothing can write any more: one last look.
  Value& verify_for_good(Value& value);

  void begin_step() { backup_bytes_ = 0; }

 private:
  bool has_changed(Value& value);
  Value& split(Value& value);

  Device& device_;
  Residency& residency_;
  Recorder& recorder_;
  std::int64_t backup_allowance_bytes_;
  std::int64_t backup_bytes_ = 0;
};

}  // namespace ebbtide::runtime

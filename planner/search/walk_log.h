#pragma once

#include <cstdint>
#include <vector>

#include "planner/search/outlook.h"

namespace ebbtide::planner {

/// Writes down what a walk does, as histories. They hold no evictions: a value leaves right after
/// its last use, however much later the walk chose to evict it.
class WalkLog {
 public:
  explicit WalkLog(const Outlook& outlook);

  [[nodiscard]] std::int64_t host_bytes() const { return host_bytes_; }
  /// A stage has more passes than a moment can hold. The log is then of no use.
  [[nodiscard]] bool is_overrun() const { return pass_ >= kLastPass; }
  /// Some history has a use that no op makes, to keep a value until the host has room for it.
  [[nodiscard]] bool has_waited_for_host() const { return has_waited_for_host_; }
  /// Whether the program's op at this stage is the last to have touched the value.
  [[nodiscard]] bool was_touched_by_program(ValueId id, OpId stage) const;

  /// An op runs, as a replay or as the program's own. Reads and makings that follow are its.
  void begin_run(OpId stage, OpId op);
  void note_read(ValueId id);
  void note_remade(ValueId id);
  /// The next touch of the value's plain history happens.
  void note_program_touch(ValueId id);
  /// The value goes to the host, and stays there until its next touch.
  void note_offload(ValueId id, OpId stage);
  /// A value on the host is no longer of use.
  void note_expiry_on_host(ValueId id);

  std::vector<History> finish() &&;

 private:
  void append(ValueId id, Touch touch);

  const Outlook& outlook_;
  std::vector<History> histories_;
  std::vector<std::uint32_t> program_touches_;
  /// For each value: the stage at which it went to the host, or kNone if it is not there.
  std::vector<OpId> offloaded_at_;
  std::vector<std::int32_t> last_pass_of_stage_;
  /// The start of the latest run, with its pass counted from zero.
  Moment run_ = -1;
  std::int32_t pass_ = 0;
  std::int64_t host_bytes_ = 0;
  /// No less than the host has held at any time.
  std::int64_t host_peak_bytes_ = 0;
  /// The end of the last run that gave host memory back.
  Moment host_released_at_ = 0;
  bool has_waited_for_host_ = false;
};

}  // namespace ebbtide::planner

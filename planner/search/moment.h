// The planner's time axis. A stage is one op of the program, with the replays that come right
// before it. These run in passes. Within a pass ops keep their original order, so an op's id is
// also its place. Most stages have only their last pass, which ends with the program's op.
#pragma once

#include <cstdint>

#include "planner/graph.h"

namespace ebbtide::planner {

/// From the highest bits down: the stage, the pass, the op, and whether it is the op's end.
using Moment = std::int64_t;

inline constexpr int kPassShift = 26;
inline constexpr int kStageShift = 38;
inline constexpr std::int32_t kLastPass = (1 << (kStageShift - kPassShift)) - 1;
inline constexpr OpId kMostPlannedOps = (1 << (kPassShift - 1)) - 2;

constexpr Moment stage_start(OpId stage) {
  return Moment{stage} << kStageShift;
}
/// When `op` starts within `stage`. The program's own op is op_start(stage, stage).
constexpr Moment op_start(OpId stage, OpId op, std::int32_t pass = kLastPass) {
  return stage_start(stage) + (Moment{pass} << kPassShift) + 2 + 2 * Moment{op};
}
constexpr Moment op_end(OpId stage, OpId op) {
  return op_start(stage, op) + 1;
}
/// The start and the end of the op that a moment belongs to.
constexpr Moment round_to_start(Moment moment) {
  return moment & ~Moment{1};
}
constexpr Moment round_to_end(Moment moment) {
  return moment | 1;
}
constexpr OpId stage_of(Moment moment) {
  return static_cast<OpId>(moment >> kStageShift);
}
constexpr std::int32_t pass_of(Moment moment) {
  return static_cast<std::int32_t>(moment >> kPassShift) & kLastPass;
}
constexpr OpId op_of(Moment moment) {
  return static_cast<OpId>((moment & ((Moment{1} << kPassShift) - 1)) / 2 - 1);
}
constexpr Moment in_last_pass(Moment moment) {
  return moment | Moment{kLastPass} << kPassShift;
}

/// Memory in use from `begin` up to, not including, `end`.
struct Interval {
  Moment begin = 0;
  Moment end = 0;
  std::int64_t bytes = 0;

  bool operator==(const Interval&) const = default;
};

}  // namespace ebbtide::planner

// The search's time axis. A stage is one op of the program, with the replays that come right
// before it. Those run in their original order, so an op's id is also its place in any stage.
#pragma once

#include <cstdint>

#include "planner/graph.h"

namespace ebbtide::planner {

using Moment = std::int64_t;

constexpr Moment stage_start(OpId stage) {
  return Moment{stage} << 32;
}
/// When `op` starts within `stage`. The program's own op is op_start(stage, stage).
constexpr Moment op_start(OpId stage, OpId op) {
  return stage_start(stage) + 2 + 2 * Moment{op};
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
  return static_cast<OpId>(moment >> 32);
}
constexpr OpId op_of(Moment moment) {
  return static_cast<OpId>((moment - stage_start(stage_of(moment))) / 2 - 1);
}

/// Memory in use from `begin` up to, not including, `end`.
struct Interval {
  Moment begin = 0;
  Moment end = 0;
  std::int64_t bytes = 0;

  bool operator==(const Interval&) const = default;
};

}  // namespace ebbtide::planner

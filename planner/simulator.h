// Times a plan on one compute stream and two first-in, first-out copy lanes.
#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

#include "planner/plan.h"

namespace ebbtide::planner {

struct Timing {
  double step_seconds = 0;
  /// Beyond the program's own ops.
  double extra_seconds = 0;
  double replay_seconds = 0;
  /// How long the compute stream waited for copies.
  double stall_seconds = 0;
};

struct Event {
  enum class Kind : std::uint8_t { kOp, kReplay, kStall, kCopyOut, kFetch };

  Kind kind;
  /// An op for the first two kinds, and otherwise a value.
  std::int32_t target;
  double start_seconds;
  double seconds;
};

/// The plan must pass check_plan. `events`, if given, gets those of each kind in order of time.
Timing simulate(const Problem& problem, const Plan& plan, std::vector<Event>* events = nullptr,
                const std::stop_token& stop = {});

}  // namespace ebbtide::planner

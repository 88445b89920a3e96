// Builds a schedule in one pass, as the runtime's online policy would: it keeps what fits, evicts
// when an op has no room, and replays what is missing when it is asked for.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/search/eviction_queue.h"
#include "planner/search/outlook.h"

namespace ebbtide::planner {

struct WalkResult {
  /// They fit the limits. Nothing if the walk ran out of room, or replays multiplied without end.
  std::optional<std::vector<History>> histories;
  /// Every stage has one pass and every replay serves a use, so a Schedule can take the histories.
  bool is_editable = true;
  /// Rises about as time is spent, but the same on every machine.
  std::int64_t work = 0;
  /// If a replay found no room: the values that would have made it needless.
  std::vector<Need> should_keep;
};

/// The work is about linear in the ops that run, replays included. No value is dropped in the
/// gap before one of the needs in `kept_for`.
WalkResult walk(const Outlook& outlook, const EvictionPolicy& policy,
                const std::vector<Need>& kept_for = {});

}  // namespace ebbtide::planner

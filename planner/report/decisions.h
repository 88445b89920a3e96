#pragma once

#include <cstdint>
#include <vector>

#include "planner/plan.h"

namespace ebbtide::planner {

/// What a plan does with a value that backward needs, itself or for a replay.
struct Decision {
  enum class Kind : std::uint8_t {
    kKeep,
    kRecompute,
    kOffload,
    /// Kept only to recompute others from.
    kCheckpoint,
  };

  ValueId value = kNone;
  Kind kind = Kind::kKeep;
  /// Of its producer.
  std::int32_t replays = 0;
};

/// In the order of the values.
std::vector<Decision> decisions_of(const Graph& graph, const Plan& plan);
const char* name_of(Decision::Kind kind);

}  // namespace ebbtide::planner

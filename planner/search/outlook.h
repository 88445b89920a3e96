#pragma once

#include <stop_token>
#include <vector>

#include "planner/search/history.h"

namespace ebbtide::planner {

/// What is known of a step before any decision is made. All walks and searches share one.
struct Outlook {
  /// The values that something happens to at one op of the program.
  struct Agenda {
    /// They have no producer, and the program first holds them here.
    ValueIds met;
    /// Backward asks for them.
    ValueIds asked;
    /// Nothing reads them here, but they must exist, on the device or the host.
    ValueIds retained;
    /// The program lets go of them.
    ValueIds released;
    /// Neither backward nor a replay can need them after this op.
    ValueIds expiring;
  };

  /// The problem must outlive the outlook.
  explicit Outlook(const Problem& problem, std::stop_token stop_token = {});

  /// The first op from `now` on that needs the value itself, or else the last that may need it for
  /// a replay.
  [[nodiscard]] OpId due_at(ValueId id, OpId now) const;

  const Problem& problem;
  std::stop_token stop;
  /// The histories when everything that backward needs is kept, and the memory in use at each op.
  std::vector<History> plain;
  std::vector<std::int64_t> plain_level_bytes;
  std::vector<Agenda> agendas;
  /// For each value: the replayable ops that read it, in order.
  std::vector<ValueIds> readers;
  /// For each value: the last op that asks for it or retains it, or kNone.
  std::vector<OpId> needed_until;
  /// The same, over the value and all that can be recomputed from it.
  std::vector<OpId> useful_until;
};

}  // namespace ebbtide::planner

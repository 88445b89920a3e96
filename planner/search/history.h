// The search's decisions: for each value, the moments at which it is made and used. It is on the
// device from each making to the last use before the next, less the gaps that are offloaded.
#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

#include "planner/plan.h"
#include "planner/search/moment.h"

namespace ebbtide::planner {

struct Touch {
  enum class Kind : std::uint8_t {
    kBirth,
    kReplay,
    kUse,
    /// The value must still exist here, but the host will do.
    kRetain,
  };

  /// The end of the op concerned; its start for a use that overwrites the value.
  Moment moment = 0;
  Kind kind = Kind::kUse;
  /// The value spends the gap before this use on the host.
  bool fetched = false;
  /// For a fetched use: stages that must be free of the value, at the price of stalls.
  Span away;

  [[nodiscard]] bool makes() const { return kind == Kind::kBirth || kind == Kind::kReplay; }
  /// The value stays on the device from the touch before to this one.
  [[nodiscard]] bool continues() const { return !makes() && !fetched; }
};

/// One value's touches in order of time. The first is its birth.
using History = std::vector<Touch>;

/// Whether a fetched use, which is part of this history, really brings the value back.
inline bool needs_device(const History& history, const Touch& use) {
  return use.kind != Touch::Kind::kRetain || &use != &history.back();
}

/// Every value's history when everything that backward needs is kept.
std::vector<History> plain_histories(const Problem& problem, const std::stop_token& stop);

/// The memory in use during each op, under the plain histories.
std::vector<std::int64_t> plain_levels(const Graph& graph, const std::vector<History>& plain,
                                       const std::stop_token& stop);

/// The same, with every value away that can be recomputed or offloaded. No plan is below it.
std::vector<std::int64_t> least_levels(const Problem& problem, const std::vector<History>& plain,
                                       const std::stop_token& stop);

/// Whether the program itself holds the value just after `moment`.
bool program_holds(const Value& value, Moment moment);

/// The index of the first touch after `moment`.
std::size_t index_after(const History& history, Moment moment);

bool is_replayed_at(const History& history, Moment moment);

/// What an op takes while it runs: its workspace and all of its outputs.
std::int64_t running_bytes(const Graph& graph, OpId op);

}  // namespace ebbtide::planner

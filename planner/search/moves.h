#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/search/schedule.h"

namespace ebbtide::planner {

/// The time between two touches of a value, named by the later one.
struct Gap {
  ValueId value = kNone;
  std::size_t index = 0;
};

/// How a new replay gets those of its inputs that are not on the device.
struct Sourcing {
  /// The price of keeping a byte over one crowded stage, weighed against replaying further back.
  double seconds_per_byte_stage = 0;
  /// Pull a later replay of the same op forward instead of running the op twice.
  bool merge = true;
  /// Replay ahead of the last op with outputs before the use, so that those take no room yet.
  bool is_early = false;
  /// Inputs that are kept for it wait on the host.
  bool offload = false;
  /// If set, replaces the price: exactly these ops are replayed.
  const std::vector<bool>* replayed_ops = nullptr;
};

/// Edits to a schedule that keep it sound: every use follows a making, every replay has its
/// inputs and serves a use. Each is part of the schedule's open trial.
class Moves {
 public:
  explicit Moves(Schedule& schedule);

  /// Takes note of which stages are at or near the limit now. Prices rest on it.
  void survey();
  [[nodiscard]] std::int32_t crowded_stages(Moment from, Moment until) const;

  /// The gap ends in a use, and the program does not hold the value during it.
  [[nodiscard]] bool is_evictable(Gap gap) const;
  [[nodiscard]] bool can_recompute(ValueId id) const;
  [[nodiscard]] bool can_offload(ValueId id) const;

  /// Drops the value over an evictable gap and replays it. False, with no edit, if there is no
  /// place for the replay.
  bool recompute(Gap gap, const Sourcing& sourcing);
  /// Offloads over an evictable gap.
  void offload(Gap gap, Span away);
  /// Keeps the value over a gap that ends in a replay or a fetch.
  void keep(Gap gap);

 private:
  struct Estimate {
    std::uint64_t move = 0;
    double seconds = 0;
    bool replay = false;
  };

  [[nodiscard]] bool is_replayed(OpId op, Moment end) const;
  [[nodiscard]] std::optional<Moment> next_replay(OpId op, Moment after) const;
  [[nodiscard]] bool is_on_device(ValueId id, Moment moment) const;
  const Estimate& estimate(ValueId id, OpId stage, int depth);
  void add_replay(ValueId id, OpId stage, int depth);
  void add_use(ValueId id, Moment moment, int depth);
  void insert_making(ValueId id, Moment end);
  void pull_forward(OpId op, Moment from, Moment to);
  void remove_making(ValueId id, Moment end);
  void remove_unused_replays();
  [[nodiscard]] Moment use_moment(ValueId input, OpId stage, OpId op) const;

  Schedule& schedule_;
  const Graph& graph_;
  std::vector<std::int32_t> crowded_before_stage_;
  Sourcing sourcing_;
  std::uint64_t move_ = 0;
  std::vector<Estimate> estimates_;
  std::vector<ValueId> maybe_unused_;
};

}  // namespace ebbtide::planner

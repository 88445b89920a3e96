#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "planner/search/moves.h"
#include "planner/search/outlook.h"

namespace ebbtide::planner {

/// Minimises time plus a price on overflow. The same seed gives the same schedule.
class LocalSearch {
 public:
  /// A descent and an annealing each stop after about `work_per_phase` of Schedule::work().
  LocalSearch(const Outlook& outlook, std::uint64_t seed, std::int64_t work_per_phase);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  /// Recomputes every saved value whose producer is one of these ops.
  void start_from(const std::vector<bool>& replayed_ops);
  /// Takes over the histories of a walk, which must be editable.
  void start_from(const std::vector<History>& histories);
  /// Raises the price until the schedule fits, taking each move that pays on the way. Returns
  /// whether it fits; if it does, it is bookmarked.
  bool descend();
  /// Tries random moves under a falling temperature, times `heat`, and bookmarks each best fit.
  void anneal(std::int64_t trials_per_value, std::int64_t most_trials, double heat);
  /// Whether the schedule's bookmark fits the limits.
  [[nodiscard]] bool has_fit() const { return best_seconds_ >= 0; }

 private:
  enum class Way : std::uint8_t {
    kKeep,
    kRecompute,
    kRecomputeAgain,
    kRecomputeFromKept,
    kRecomputeDeeply,
    kRecomputeEarly,
    kRecomputeFromHost,
    kOffloadOverPeak,
    kOffloadThroughout,
  };

  [[nodiscard]] double energy(const Schedule::Score& score) const;
  bool make(Way way, Gap gap, double price_scale);
  bool improve(Gap gap);
  void retime_copies();
  bool sweep();
  void begin_phase();
  void accept(const Schedule::Score& score);

  Schedule schedule_;
  Moves moves_;
  std::mt19937_64 random_;
  /// The values worth a move, largest first.
  std::vector<ValueId> candidates_;
  std::vector<Way> ways_;
  Schedule::Score current_;
  double plain_overflow_;
  std::int64_t work_per_phase_;
  double seconds_per_overflow_ = 0;
  double best_seconds_ = -1;
  std::int64_t work_limit_ = 0;
};

}  // namespace ebbtide::planner

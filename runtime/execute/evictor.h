#pragma once

#include <cstdint>
#include <vector>

#include "runtime/values/residency.h"

namespace ebbtide::runtime {

/// The half of the online policy that decides what leaves the device. It runs steps that have no
/// plan, and is the safety net under those that have one.
class Evictor {
 public:
  Evictor(Residency& residency, std::int64_t budget_bytes)
      : residency_(residency), budget_bytes_(budget_bytes) {}

  /// Where forward or backward is, as a tick. The further a value's tick, the later it is needed.
  void set_cursor(std::int64_t tick) { cursor_tick_ = tick; }
  /// Call it before the residency frees any value.
  void forget_ranking() { ranking_.clear(); }
  /// The rematerializer brackets each chain of replays, and each single replay, with +1 and -1.
  void count_chain(int change) { running_chains_ += change; }
  void count_replay(int change) { running_replays_ += change; }

  /// Evicts the value with about the lowest cost / (bytes x distance to its next use). Returns
  /// false if none can go.
  bool evict_one();
  /// Frees something at a higher price: inputs of queued replays first, then what a full host has
  /// kept back, then roots. Roots older than `forfeit_before_tick` go even if a saved value is lost
  /// with them.
  bool evict_as_last_resort(std::int64_t forfeit_before_tick);

 private:
  struct Candidate {
    /// No more than the true score was when it was entered.
    double score;
    Value* value;
    bool is_offloaded = false;

    bool operator>(const Candidate& other) const { return score > other.score; }
  };

  bool evict_cheapest(bool spares_wanted);
  bool evict_from_ranking(bool spares_wanted);
  bool make_room_on_host();
  void rank();
  /// A score above `enough_score` may be too low, since counting stops there.
  Candidate assess(Value& value, double enough_score);
  double recompute_seconds(Value& value, double enough_seconds);
  [[nodiscard]] double copy_seconds(const Value& value) const;

  Residency& residency_;
  std::int64_t budget_bytes_;
  std::int64_t cursor_tick_ = 0;
  int running_chains_ = 0;
  int running_replays_ = 0;
  /// A heap. Scoring all values for each eviction would take time quadratic in the step's length,
  /// so a ranking serves several, and only its best entries are scored in full.
  std::vector<Candidate> ranking_;
  std::int64_t ranked_at_tick_ = 0;
  std::int64_t evictions_since_ranking_ = 0;
  std::vector<Recipe*> pending_;
};

}  // namespace ebbtide::runtime

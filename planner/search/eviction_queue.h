#pragma once

#include <cstdint>
#include <optional>
#include <queue>
#include <vector>

#include "planner/search/inventory.h"
#include "planner/search/walk_log.h"

namespace ebbtide::planner {

/// How a walk chooses what to evict. No one setting suits every graph.
struct EvictionPolicy {
  /// How much a value's evicted neighbourhood counts beside its own replay.
  double neighbourhood_weight = 1;
  /// The cost of a second of copying that compute hides. It saves the link for dear values.
  double hidden_copy_weight = 0.3;
  /// Keep values that backward never asks for, as checkpoints, if they could be rebuilt.
  bool holds_checkpoints = true;
  /// Keep them if they could not, so that what was made from them can be.
  bool holds_roots = true;
};

/// An op of the program at which a value must exist.
struct Need {
  ValueId value = kNone;
  OpId op = kNone;
};

/// Orders the values on the device by cost / (bytes x distance to their next use), as Dynamic
/// Tensor Rematerialization does. Scores mostly rise with time, so a value is scored again only
/// when it reaches the front.
class EvictionQueue {
 public:
  struct Eviction {
    ValueId value = kNone;
    Inventory::Place to = Inventory::Place::kNowhere;
  };

  EvictionQueue(const Outlook& outlook, const EvictionPolicy& policy,
                const std::vector<Need>& kept_for, Inventory& inventory, const WalkLog& log);

  /// Call whenever a value on the device loses its last pin or want.
  void offer(ValueId id);
  /// Nothing if no value can leave. What a queued replay reads is dropped only if `drops_wanted`.
  std::optional<Eviction> take(bool drops_wanted);

  /// The value may not be dropped now, because of one of the needs in `kept_for`.
  [[nodiscard]] bool is_kept(ValueId id) const;
  [[nodiscard]] bool can_offload(ValueId id) const;
  /// Compute has run for this long, which gave the link time.
  void pass_time(double seconds) { clock_seconds_ += seconds; }

 private:
  /// A later tier is used only when the earlier ones are empty.
  enum class Tier : std::uint8_t { kIdle, kWanted, kAbandoned, kStuck };
  struct Entry {
    Tier tier = Tier::kIdle;
    double score = 0;
    ValueId value = kNone;
    /// Of the value's entries, only the last counts.
    std::uint32_t version = 0;
    Inventory::Place to = Inventory::Place::kNowhere;

    bool operator>(const Entry& other) const;
  };

  [[nodiscard]] double byte_stages(ValueId id) const;
  [[nodiscard]] double stall_seconds(ValueId id) const;
  void score(Entry& entry, bool drops_wanted);
  std::optional<Eviction> take_queued(bool drops_wanted);

  const Outlook& outlook_;
  const Problem& problem_;
  EvictionPolicy policy_;
  /// In order of value.
  std::vector<Need> kept_for_;
  Inventory& inventory_;
  const WalkLog& log_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
  /// They could not leave when they were last scored.
  std::vector<Entry> stuck_;
  std::vector<std::uint32_t> versions_;
  std::vector<double> offered_at_seconds_;
  double clock_seconds_ = 0;
  double link_busy_seconds_ = 0;
};

}  // namespace ebbtide::planner

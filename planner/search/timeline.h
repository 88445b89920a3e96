#pragma once

#include <cstdint>
#include <vector>

#include "planner/search/moment.h"

namespace ebbtide::planner {

/// Memory in use over a step, against a limit. An update costs about the square root of the
/// number of stages.
class Timeline {
 public:
  /// One figure a stage: what is in use there before any interval is added.
  Timeline(const std::vector<std::int64_t>& base_bytes, std::int64_t limit_bytes);

  void add(const Interval& interval) { change(interval, interval.bytes); }
  void remove(const Interval& interval) { change(interval, -interval.bytes); }

  void replace(const Interval& before, const Interval& after);
  /// Levels are right only after this. A stage with many changes is then summed once, not each
  /// time.
  void settle();

  /// The most memory in use at any moment of the stage.
  [[nodiscard]] std::int64_t level_bytes(OpId stage) const {
    return level_bytes_[stage] + blocks_[stage >> block_bits_].offset_bytes;
  }
  /// The first stage in [first, last] with the highest level.
  [[nodiscard]] OpId highest_stage(OpId first, OpId last) const;
  /// The sum over all stages of how far each is above the limit; zero when everything fits.
  /// Unlike the peak, it rewards every step towards fitting.
  [[nodiscard]] double overflow();

 private:
  struct Change {
    Moment moment;
    std::int64_t bytes;
  };
  struct Stage {
    std::vector<Change> changes;
    std::int64_t rise_bytes = 0;
    bool is_unsettled = false;
  };
  struct Block {
    std::int64_t offset_bytes = 0;
    // Of the block's levels, without the offset.
    std::int64_t lowest_bytes = 0;
    std::int64_t highest_bytes = 0;
    std::int64_t total_bytes = 0;
    bool stale = true;
  };

  [[nodiscard]] OpId block_end(OpId stage) const {
    return ((stage >> block_bits_) + 1) << block_bits_;
  }
  void change(const Interval& interval, std::int64_t bytes);
  void change_within_stage(Moment moment, std::int64_t bytes);

  std::int64_t limit_bytes_;
  /// A block has 2 to this power of stages.
  int block_bits_;
  std::vector<std::int64_t> level_bytes_;
  std::vector<Stage> stages_;
  std::vector<Block> blocks_;
  std::vector<OpId> unsettled_;
};

}  // namespace ebbtide::planner

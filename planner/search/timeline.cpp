#include "planner/search/timeline.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>
#include <utility>

namespace ebbtide::planner {

Timeline::Timeline(const std::vector<std::int64_t>& base_bytes, std::int64_t limit_bytes)
    : limit_bytes_(limit_bytes),
      block_bits_(static_cast<int>(std::bit_width(base_bytes.size())) / 2),
      level_bytes_(base_bytes),
      stages_(base_bytes.size()),
      blocks_((base_bytes.size() + (1U << block_bits_) - 1) >> block_bits_) {}

/// Most edits move one end of an interval, and only the difference need be touched.
void Timeline::replace(const Interval& before, const Interval& after) {
  if (before.bytes == after.bytes && before.begin == after.begin &&
      before.begin <= std::min(before.end, after.end)) {
    add({before.end, after.end, after.bytes});
    remove({after.end, before.end, after.bytes});
  } else {
    remove(before);
    add(after);
  }
}

void Timeline::change(const Interval& interval, std::int64_t bytes) {
  if (interval.begin >= interval.end) return;
  change_within_stage(interval.begin, bytes);
  change_within_stage(interval.end, -bytes);
  const OpId last = stage_of(interval.end);
  for (OpId stage = stage_of(interval.begin) + 1; stage <= last;) {
    Block& block = blocks_[stage >> block_bits_];
    const OpId next = block_end(stage);
    if (next - stage == 1 << block_bits_ && next <= last + 1) {
      block.offset_bytes += bytes;
      stage = next;
      continue;
    }
    block.stale = true;
    for (const OpId end = std::min(next, last + 1); stage < end; ++stage) {
      level_bytes_[stage] += bytes;
    }
  }
}

void Timeline::change_within_stage(Moment moment, std::int64_t bytes) {
  const OpId index = stage_of(moment);
  Stage& stage = stages_[index];
  const auto at = std::ranges::lower_bound(stage.changes, moment, {}, &Change::moment);
  if (at == stage.changes.end() || at->moment != moment) {
    stage.changes.insert(at, {moment, bytes});
  } else if (at->bytes + bytes == 0) {
    stage.changes.erase(at);
  } else {
    at->bytes += bytes;
  }
  if (!std::exchange(stage.is_unsettled, true)) unsettled_.push_back(index);
}

void Timeline::settle() {
  for (const OpId index : unsettled_) {
    Stage& stage = stages_[index];
    std::int64_t running_bytes = 0;
    std::int64_t rise_bytes = 0;
    for (const Change& change : stage.changes) {
      running_bytes += change.bytes;
      rise_bytes = std::max(rise_bytes, running_bytes);
    }
    stage.is_unsettled = false;
    if (rise_bytes == stage.rise_bytes) continue;
    level_bytes_[index] += rise_bytes - std::exchange(stage.rise_bytes, rise_bytes);
    blocks_[index >> block_bits_].stale = true;
  }
  unsettled_.clear();
}

OpId Timeline::highest_stage(OpId first, OpId last) const {
  OpId highest = first;
  std::int64_t highest_bytes = level_bytes(first);
  for (OpId stage = first + 1; stage <= last; ++stage) {
    const Block& block = blocks_[stage >> block_bits_];
    if (!block.stale && block.highest_bytes + block.offset_bytes <= highest_bytes) {
      stage = block_end(stage) - 1;
    } else if (level_bytes(stage) > highest_bytes) {
      highest = stage;
      highest_bytes = level_bytes(stage);
    }
  }
  return highest;
}

double Timeline::overflow() {
  settle();
  double total = 0;
  for (std::size_t index = 0; index < blocks_.size(); ++index) {
    Block& block = blocks_[index];
    if (!block.stale && block.highest_bytes + block.offset_bytes <= limit_bytes_) continue;
    const auto rest = std::span(level_bytes_).subspan(index << block_bits_);
    const auto levels = rest.first(std::min(std::size_t{1} << block_bits_, rest.size()));
    if (block.stale) {
      const auto [lowest, highest] = std::ranges::minmax(levels);
      block = {block.offset_bytes, lowest, highest,
               std::accumulate(levels.begin(), levels.end(), std::int64_t{0}), false};
    }
    const std::int64_t room_bytes = limit_bytes_ - block.offset_bytes;
    if (block.highest_bytes <= room_bytes) continue;
    std::int64_t over_bytes = 0;
    if (block.lowest_bytes >= room_bytes) {
      over_bytes = block.total_bytes - room_bytes * std::ssize(levels);
    } else {
      for (const std::int64_t level : levels)
        over_bytes += std::max(level, room_bytes) - room_bytes;
    }
    total += static_cast<double>(over_bytes);
  }
  return total;
}

}  // namespace ebbtide::planner

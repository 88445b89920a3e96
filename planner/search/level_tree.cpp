#include "planner/search/level_tree.h"

#include <algorithm>
#include <bit>

namespace ebbtide::planner {

LevelTree::LevelTree(const std::vector<std::int64_t>& level_bytes)
    : leaf_count_(static_cast<std::int32_t>(std::bit_ceil(level_bytes.size()))),
      nodes_(2 * std::bit_ceil(level_bytes.size())) {
  for (std::size_t slot = 0; slot < level_bytes.size(); ++slot) {
    nodes_[leaf_count_ + slot].highest_bytes = level_bytes[slot];
  }
  for (std::size_t node = leaf_count_ - 1; node > 0; --node) {
    nodes_[node].highest_bytes =
        std::max(nodes_[2 * node].highest_bytes, nodes_[2 * node + 1].highest_bytes);
  }
}

void LevelTree::add(std::int32_t first, std::int32_t end, std::int64_t bytes) {
  if (first < end) add(1, {0, leaf_count_}, {first, end}, bytes);
}

std::int32_t LevelTree::first_above(std::int32_t first, std::int32_t end,
                                    std::int64_t bytes) const {
  const std::int32_t slot = find(1, {0, leaf_count_}, {first, end}, bytes, false);
  return slot < 0 ? end : slot;
}

std::int32_t LevelTree::last_above(std::int32_t first, std::int32_t end, std::int64_t bytes) const {
  const std::int32_t slot = find(1, {0, leaf_count_}, {first, end}, bytes, true);
  return slot < 0 ? first - 1 : slot;
}

void LevelTree::add(std::size_t node, Range covered, Range range, std::int64_t bytes) {
  if (range.end <= covered.first || covered.end <= range.first) return;
  if (range.first <= covered.first && covered.end <= range.end) {
    nodes_[node].added_bytes += bytes;
    nodes_[node].highest_bytes += bytes;
    return;
  }
  const std::int32_t middle = covered.first + (covered.end - covered.first) / 2;
  add(2 * node, {covered.first, middle}, range, bytes);
  add(2 * node + 1, {middle, covered.end}, range, bytes);
  nodes_[node].highest_bytes =
      nodes_[node].added_bytes +
      std::max(nodes_[2 * node].highest_bytes, nodes_[2 * node + 1].highest_bytes);
}

/// Negative if there is no such slot.
std::int32_t LevelTree::find(std::size_t node, Range covered, Range range, std::int64_t bytes,
                             bool wants_last) const {
  if (range.end <= covered.first || covered.end <= range.first ||
      nodes_[node].highest_bytes <= bytes) {
    return -1;
  }
  if (covered.end - covered.first == 1) return covered.first;
  const std::int32_t middle = covered.first + (covered.end - covered.first) / 2;
  for (const bool is_right : {wants_last, !wants_last}) {
    const Range half = is_right ? Range{middle, covered.end} : Range{covered.first, middle};
    const std::int32_t slot = find(2 * node + (is_right ? 1 : 0), half, range,
                                   bytes - nodes_[node].added_bytes, wants_last);
    if (slot >= 0) return slot;
  }
  return -1;
}

}  // namespace ebbtide::planner

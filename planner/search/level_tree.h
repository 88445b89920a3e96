#pragma once

#include <cstdint>
#include <vector>

namespace ebbtide::planner {

/// Memory in use at each of a row of slots, as a segment tree. Ranges are [first, end), and each
/// call takes logarithmic time.
class LevelTree {
 public:
  explicit LevelTree(const std::vector<std::int64_t>& level_bytes);

  void add(std::int32_t first, std::int32_t end, std::int64_t bytes);
  /// The first slot of the range whose level is above `bytes`, or `end` if there is none.
  [[nodiscard]] std::int32_t first_above(std::int32_t first, std::int32_t end,
                                         std::int64_t bytes) const;
  /// The last such slot, or `first - 1` if there is none.
  [[nodiscard]] std::int32_t last_above(std::int32_t first, std::int32_t end,
                                        std::int64_t bytes) const;

 private:
  struct Node {
    /// Added to every slot below this node.
    std::int64_t added_bytes = 0;
    /// The highest level below it, less what the nodes above it add.
    std::int64_t highest_bytes = 0;
  };
  struct Range {
    std::int32_t first;
    std::int32_t end;
  };

  void add(std::size_t node, Range covered, Range range, std::int64_t bytes);
  [[nodiscard]] std::int32_t find(std::size_t node, Range covered, Range range, std::int64_t bytes,
                                  bool wants_last) const;

  std::int32_t leaf_count_;
  /// The root is at 1, and a node's children are at twice its index and the next.
  std::vector<Node> nodes_;
};

}  // namespace ebbtide::planner

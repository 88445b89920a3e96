#pragma once

#include <cstdint>
#include <string_view>

namespace ebbtide::planner {

/// A size that may be a share of a total which is not known yet.
struct Size {
  double number = 0;
  bool is_share = false;

  [[nodiscard]] std::int64_t bytes(std::int64_t total_bytes) const {
    return static_cast<std::int64_t>(is_share ? number * static_cast<double>(total_bytes) : number);
  }
};

/// As parse_bytes, or a percentage. Both throw std::invalid_argument.
Size parse_size(std::string_view text);
/// As parse_bytes, with or without "/s".
double parse_bytes_per_second(std::string_view text);

}  // namespace ebbtide::planner

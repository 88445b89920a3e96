#pragma once

#include <string_view>

namespace ebbtide::torch_ext {

/// The ops of one row of a table.
struct NameList {
  /// With white space before and after each.
  std::string_view names;

  [[nodiscard]] constexpr bool has(std::string_view name) const {
    const auto is_gap = [&](std::size_t at) {
      return at < names.size() && (names[at] == ' ' || names[at] == '\n');
    };
    if (name.empty()) return false;
    for (std::size_t at = names.find(name, 1); at != names.npos; at = names.find(name, at + 1)) {
      if (is_gap(at - 1) && is_gap(at + name.size())) return true;
    }
    return false;
  }
};

}  // namespace ebbtide::torch_ext

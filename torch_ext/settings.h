#pragma once

#include <ebbtide/options.h>

#include <cstdint>
#include <optional>

namespace ebbtide::torch_ext {

/// A size that may be a share of a total which is not known yet.
struct Size {
  double number = 0;
  bool is_share = false;

  [[nodiscard]] std::int64_t bytes(std::int64_t total_bytes) const {
    return static_cast<std::int64_t>(is_share ? number * static_cast<double>(total_bytes) : number);
  }
};

/// Options that have been checked. What is empty takes its default once the device is known.
struct Settings {
  /// Throws std::invalid_argument, naming the option.
  explicit Settings(const Options& options);

  std::optional<Size> budget;
  std::optional<Size> host_budget;
  std::optional<double> link_bytes_per_second;
  bool recompute;
};

}  // namespace ebbtide::torch_ext

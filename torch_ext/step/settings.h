#pragma once

#include <ebbtide/options.h>

#include <memory>
#include <optional>

#include "planner/saved_plan.h"
#include "planner/size.h"
#include "planner/step.h"

namespace ebbtide::torch_ext {

using planner::Size;

/// Options that have been checked. What is empty takes its default once the device is known.
struct Settings {
  /// Throws std::invalid_argument, naming the option, or std::filesystem::filesystem_error.
  explicit Settings(const Options& options);
  static Settings for_tracing(planner::DeviceKind kind);

  std::optional<Size> budget;
  std::optional<Size> host_budget;
  std::optional<double> link_bytes_per_second;
  bool recompute;
  /// By EBBTIDE_DISABLE: steps run as if there were no runtime.
  bool is_disabled;
  std::shared_ptr<const planner::SavedPlan> saved_plan;
  /// Steps run on the meta device, which stands in for this kind.
  std::optional<planner::DeviceKind> traced_kind;
};

}  // namespace ebbtide::torch_ext

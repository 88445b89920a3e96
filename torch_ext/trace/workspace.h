// What kernels take beyond their outputs, which shapes do not show. docs/reports.md has the table.
#pragma once

#include <cstdint>

#include "planner/step.h"
#include "torch_ext/managed_device.h"

namespace ebbtide::torch_ext {

/// Workspace is `bytes`, plus `outputs` times the size of the op's outputs.
struct Workspace {
  std::int64_t bytes = 0;
  std::int64_t outputs = 0;
  /// The two are alternatives, and the larger counts.
  bool is_either = false;
};

Workspace workspace_of(planner::DeviceKind kind, const OpSite& site);

}  // namespace ebbtide::torch_ext

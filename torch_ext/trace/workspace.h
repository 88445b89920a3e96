// What kernels take beyond their outputs, which shapes do not show. docs/reports.md has the table.
#pragma once

#include <cstdint>

#include "planner/step.h"
#include "torch_ext/device/managed_device.h"

namespace ebbtide::torch_ext {

struct Workspace {
  std::int64_t bytes = 0;
  bool is_at_least_the_outputs = false;
  /// On top of that, as a share of the outputs' size.
  double padding_share = 0;
};

Workspace workspace_of(planner::DeviceKind kind, const OpSite& site);

}  // namespace ebbtide::torch_ext

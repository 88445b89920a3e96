#pragma once

#include <memory>

#include "torch_ext/device/managed_device.h"

namespace ebbtide::torch_ext {

/// The meta device, standing in for a device of this kind.
std::unique_ptr<ManagedDevice> make_shape_device(planner::DeviceKind kind);

}  // namespace ebbtide::torch_ext

#pragma once

#include <c10/core/DeviceType.h>

#include "runtime/transfer/driver.h"

namespace ebbtide::torch_ext {

/// Null for a kind of device that has none, which can then recompute but not offload.
const runtime::Driver* find_driver(c10::DeviceType type);
/// Before the first step on that kind of device. The driver must last for the rest of the process.
void register_driver(c10::DeviceType type, const runtime::Driver& driver);

}  // namespace ebbtide::torch_ext

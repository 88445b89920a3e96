// Turns a runtime's settings into what its session needs, once the device is known.
#pragma once

#include <memory>

#include "runtime/engine.h"
#include "torch_ext/step/settings.h"

namespace ebbtide::torch_ext {

/// Gives the user a warning in torch's way. It throws where warnings are errors.
void warn(const std::string& message);

std::unique_ptr<ManagedDevice> make_device(const Settings& settings, c10::Device device);
planner::Limits limits_for(const Settings& settings, ManagedDevice& device);
/// Returns null if offload is off.
std::unique_ptr<runtime::TransferBackend> make_transfer(const Settings& settings,
                                                        const planner::Limits& limits,
                                                        ManagedDevice& device);
/// Null if replays are not checked.
std::unique_ptr<runtime::Checksummer> make_checksummer(const Settings& settings,
                                                       const planner::Limits& limits,
                                                       ManagedDevice& device);
runtime::PlanningOptions planning_options(const Settings& settings);

}  // namespace ebbtide::torch_ext

#pragma once

namespace ebbtide::torch_ext {

/// From then on, a step on the CPU makes room before each allocation. Later calls do nothing.
void install_allocation_capture();

}  // namespace ebbtide::torch_ext

#pragma once

namespace ebbtide::torch_ext {

/// Registers the kernels that hand each op of a thread whose capture key is on to capture(). Call
/// it once.
void install_capture_kernels();

}  // namespace ebbtide::torch_ext

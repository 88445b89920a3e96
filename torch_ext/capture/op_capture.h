#pragma once

namespace ebbtide::torch_ext {

/// Registers the fallback that sees each op of a thread whose capture key is on. Call it once.
void install_op_capture();

}  // namespace ebbtide::torch_ext

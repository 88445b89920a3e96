#pragma once

#include "runtime/transfer/driver.h"

namespace ebbtide::cuda {

/// Whether the process has a CUDA runtime. Without one, the driver must not be used.
bool is_runtime_loaded();

/// Makes no CUDA call until one of its functions is called.
const runtime::Driver& driver();

}  // namespace ebbtide::cuda

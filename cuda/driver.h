#pragma once

#include "runtime/transfer/driver.h"

namespace ebbtide::cuda {

/// Makes no CUDA call until one of its functions is called.
const runtime::Driver& driver();

}  // namespace ebbtide::cuda

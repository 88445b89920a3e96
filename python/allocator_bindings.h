#pragma once

#include "torch_ext/support/allocator_access.h"

namespace ebbtide::torch_ext {

/// Goes through torch.cuda, or the like for another device.
AllocatorAccess allocator_access_through_python();

}  // namespace ebbtide::torch_ext

#include "torch_ext/support/allocator_access.h"

namespace ebbtide::torch_ext {

AllocatorAccess& allocator_access() {
  static AllocatorAccess access;
  return access;
}

}  // namespace ebbtide::torch_ext

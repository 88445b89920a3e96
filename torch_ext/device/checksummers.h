#pragma once

#include <memory>

#include "runtime/values/checksum.h"
#include "torch_ext/device/managed_device.h"

namespace ebbtide::torch_ext {

/// It delivers each checksum at once.
std::unique_ptr<runtime::Checksummer> make_cpu_checksummer();

/// Its table on the device stays a small share of `budget_bytes`. One that `sums_all_bytes` has
/// more columns in it. The device must outlive it.
std::unique_ptr<runtime::Checksummer> make_accelerator_checksummer(ManagedDevice& device,
                                                                   std::int64_t budget_bytes,
                                                                   bool sums_all_bytes);

}  // namespace ebbtide::torch_ext

// The memory that cuBLAS, cuDNN and torch's own sorts take under an op, which a run on shapes does
// not show.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

#include "torch_ext/device/managed_device.h"

namespace ebbtide::torch_ext {

/// What the op takes from the allocator for cuBLAS, whatever its shapes. Torch 2.16 does so in each
/// call, and 2.11 once for each thread and stream.
std::int64_t blas_workspace_bytes(const OpTraits& traits, c10::DeviceType type);
/// An allowance for what an op of WorkspaceClass::kScatter or kDropoutState takes, beside its
/// result and copies of its operands. It is 0 for any other.
std::int64_t scratch_allowance_bytes(const OpSite& site, c10::Device device);

/// An allowance for all that an op of WorkspaceClass::kRnn or kRnnBackward takes.
std::int64_t rnn_allowance_bytes(const OpSite& site);

}  // namespace ebbtide::torch_ext

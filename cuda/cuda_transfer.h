#pragma once

#include <memory>
#include <optional>

#include "runtime/transfer/transfer.h"

namespace ebbtide::cuda {

/// Copies on one side stream each way, to pinned slabs, ordered against compute by events alone.
/// `bytes_per_second` replaces the measured rate; it does not pace anything.
/// Throws std::runtime_error, naming the CUDA call, if there is no driver or no such device.
std::unique_ptr<runtime::TransferBackend> make_cuda_transfer(int device,
                                                             std::optional<double> bytes_per_second,
                                                             runtime::Warn warn);

}  // namespace ebbtide::cuda

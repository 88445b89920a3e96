#pragma once

#include <memory>
#include <optional>

#include "runtime/transfer/transfer.h"

namespace ebbtide::runtime {

/// A rehearsal of offload: one real thread each way copies to ordinary memory, no faster than
/// `bytes_per_second` if that is given.
std::unique_ptr<TransferBackend> make_cpu_transfer(std::optional<double> bytes_per_second);

}  // namespace ebbtide::runtime

#pragma once

#include <memory>

#include "runtime/transfer/transfer.h"

namespace ebbtide::torch_ext {

/// The same back end, with the start of each copy and each wait for one named in torch's profiler.
/// Null stays null.
std::unique_ptr<runtime::TransferBackend> named_in_profiler(
    std::unique_ptr<runtime::TransferBackend> backend);

}  // namespace ebbtide::torch_ext

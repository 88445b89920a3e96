#pragma once

#include <c10/core/Device.h>

#include <string>
#include <utility>
#include <vector>

#include "runtime/transfer/transfer.h"

namespace ebbtide::torch_ext {

struct TransferTrial {
  /// The name of each rule, and whether it held. Empty if this build cannot offload from there.
  std::vector<std::pair<std::string, bool>> rules;
  double bytes_per_second = 0;
};

/// Runs the rules of runtime/transfer/contract.h on the back end that a step would get, with
/// torch's own ops as the compute. No step may be open on this thread.
TransferTrial try_transfers(c10::Device device, const runtime::Warn& warn);

}  // namespace ebbtide::torch_ext

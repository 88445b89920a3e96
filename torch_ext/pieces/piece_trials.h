#pragma once

#include <cstdint>
#include <unordered_map>

#include "runtime/transfer/transfer.h"
#include "torch_ext/device/managed_device.h"
#include "torch_ext/pieces/row_op.h"

namespace ebbtide::torch_ext {

/// Before an op first runs in pieces with some types, it runs on a few short rows of the device's,
/// whole and in pieces, and the bits are compared. An accelerator's sum is tried at its real width
/// and number of rows too, since those pick its kernel.
class PieceTrials {
 public:
  /// What a trial may take.
  static std::int64_t workspace_bytes(const RowOp& op);

  [[nodiscard]] bool is_untried(const RowOp& op) const;
  /// The first failure is told to `warn`.
  bool passes(const RowOp& op, ManagedDevice& device, const runtime::Warn& warn);

 private:
  std::unordered_map<std::uint64_t, bool> outcomes_;
  bool has_warned_ = false;
};

}  // namespace ebbtide::torch_ext

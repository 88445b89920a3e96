// Which rows a piece must have, so that a card's kernel sums each in the order that it does in the
// whole op.
#pragma once

#include "torch_ext/device/managed_device.h"
#include "torch_ext/pieces/row_op.h"

namespace ebbtide::torch_ext {

/// A piece starts at a multiple of this.
std::int64_t row_multiple(const RowOp& op, const ManagedDevice& device);

/// It may be more than the op has. Then the op's one piece is the whole.
std::int64_t least_rows(const RowOp& op, const ManagedDevice& device);

}  // namespace ebbtide::torch_ext

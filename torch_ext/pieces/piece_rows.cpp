#include "torch_ext/pieces/piece_rows.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

namespace ebbtide::torch_ext {
namespace {

// These follow setReduceConfig, in torch's Reduce.cuh.
constexpr std::int64_t kReductionBlockThreads = 512;
constexpr std::int64_t kReductionBlockWarps = 16;
constexpr std::int64_t kMostElementsPerThread = 256;
// Torch halves an op until 32 bits can address each part, so a part has at least this much.
constexpr std::int64_t kSmallestHalfBytes = std::int64_t{1} << 30;

}  // namespace

/// Kernels pick their loads by the alignment of each row.
std::int64_t row_multiple(const RowOp& op, const ManagedDevice& device) {
  constexpr std::int64_t kAlignedElements = 16;
  if (device.kind() == planner::DeviceKind::kCpu) return 1;
  const std::int64_t elements =
      op.reduces() ? c10::multiply_integers(op.operands[0].view.row_sizes()) : op.row_elements();
  return kAlignedElements / std::gcd(elements, kAlignedElements);
}

std::int64_t least_rows(const RowOp& op, const ManagedDevice& device) {
  // A single row would be reduced by all of the CPU's threads.
  if (op.kind() != Separability::kRowReduction || !device.is_accelerator()) return 2;

  // With fewer rows than a block has warps, the block gets another shape.
  const RowView& view = op.operands[0].view;
  const std::int64_t width = view.row_sizes()[0];
  if (width <= kReductionBlockThreads * (kMostElementsPerThread - 1)) return kReductionBlockWarps;

  // A longer row is shared among blocks, unless there are more rows than the card runs blocks at
  // once. That must hold for each half of the whole op too.
  const runtime::Driver* driver = device.driver();
  const int blocks =
      driver == nullptr ? 0 : driver->resident_blocks(op.device.index(), kReductionBlockThreads);
  const auto element_bytes =
      static_cast<std::int64_t>(std::max(c10::elementSize(view.type()), c10::elementSize(op.type)));
  const std::int64_t stride_bytes = (view.extent().count() / op.rows + 1) * element_bytes;
  const std::int64_t rows = std::max<std::int64_t>(blocks + 1, kReductionBlockWarps);
  return blocks == 0 || (rows + 1) * stride_bytes > kSmallestHalfBytes ? op.rows : rows;
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/pieces/piece_trials.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "runtime/support/hash.h"
#include "torch_ext/pieces/picked_loss.h"
#include "torch_ext/pieces/piece_rows.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

struct TrialShape {
  std::int64_t rows;
  std::int64_t width;
  std::int64_t piece_rows = 0;
};

// A piece of a pointwise op is shorter than a vector loop's stride, so it takes the other loop.
constexpr TrialShape kPointwiseShape{256, 7, 2};
constexpr TrialShape kRowwiseShape{48, 67, 16};

/// The others only copy, or work on one number at a time.
bool needs_trial(const RowOp& op) {
  return !op.device.is_meta() && op.kind() != Separability::kZeros &&
         op.kind() != Separability::kSliceBackward && op.kind() != Separability::kNllLossBackward;
}

// In the trial of a sum at its real size, each row starts this many elements after the last.
constexpr std::int64_t kOverlappingRowStride = 16;

bool is_tried_at_real_size(const RowOp& op) {
  return op.kind() == Separability::kRowReduction && !op.device.is_cpu();
}

std::int64_t width_of(const RowOp& op) {
  return op.operands[0].view.row_sizes()[0];
}

std::uint64_t trial_key(const RowOp& op) {
  std::uint64_t key = runtime::mix(op.traits->hash, static_cast<int>(op.type));
  for (const RowOp::Operand& operand : op.operands) {
    key = runtime::mix(key, 64 * operand.argument + static_cast<int>(operand.view.type()));
  }
  if (!is_tried_at_real_size(op)) return key;
  return runtime::mix(runtime::mix(key, width_of(op)), std::bit_width<std::uint64_t>(op.rows));
}

/// Positive numbers that follow no pattern, or indices into a row. It leaves the generator alone.
at::Tensor sample_for(const RowOp& op, const RowOp::Operand& operand, const TrialShape& shape) {
  const c10::ScalarType type = operand.view.type();
  const bool is_floating = c10::isFloatingType(type);
  const bool has_indices = op.reduces() || op.kind() == Separability::kScatter;
  const bool is_narrow =
      (has_indices && operand.argument > 0) || operand.view.row_sizes() == std::int64_t{1};
  c10::DimVector sizes{shape.rows};
  if (!operand.view.row_sizes().empty()) sizes.push_back(is_narrow ? 1 : shape.width);
  at::Tensor numbers = at::arange(shape.rows * (sizes.size() == 1 ? 1 : sizes.back()),
                                  at::dtype(c10::kFloat).device(c10::kCPU));
  if (is_floating) {
    numbers.add_(operand.argument).mul_(1.7).sin_().add_(1.01).mul_(1.3);
  } else {
    numbers.remainder_(type == c10::kBool ? 3 : shape.width);
  }
  return numbers.view(sizes).to(type).to(op.device);
}

bool have_same_bits(const at::Tensor& one, const at::Tensor& other) {
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.cpu().reshape(-1).view(c10::kByte);
  };
  return one.scalar_type() == other.scalar_type() && bytes(one).equal(bytes(other));
}

bool is_loss_the_same(RowOp op, const at::Tensor& picked, c10::ArrayRef<at::Tensor> samples) {
  if (op.arguments[2].isTensor() && op.arguments[2].toTensor().defined()) {
    op.arguments[2] = samples[0][1].clone();
  }
  torch::jit::Stack whole = op.arguments;
  whole[0] = samples[0];
  whole[1] = samples[1];
  op.op.callBoxed(whole);
  return std::ranges::equal(
      whole, nll_loss_of_picked(op, picked, samples[1]), have_same_bits,
      [](const c10::IValue& each) { return each.toTensor(); },
      [](const c10::IValue& each) { return each.toTensor(); });
}

/// The rows overlap, so that the trial takes the memory of about one.
bool is_sum_the_same(const RowOp& op, std::int64_t piece_rows) {
  if (piece_rows >= op.rows) return true;
  const std::int64_t width = width_of(op);
  const at::Tensor numbers =
      sample_for(op, op.operands[0], {1, width + op.rows * kOverlappingRowStride});
  const auto sums = [&](std::int64_t rows) {
    return numbers.as_strided({rows, width}, {kOverlappingRowStride, 1}).sum(1);
  };
  return have_same_bits(sums(op.rows).narrow(0, 0, piece_rows), sums(piece_rows));
}

bool run_trial(const RowOp& op, const ManagedDevice& device) {
  const BareDispatch bare;
  if (is_tried_at_real_size(op) && !is_sum_the_same(op, least_rows(op, device))) return false;
  const bool is_pointwise = op.kind() <= Separability::kPointwiseOnAccelerator;
  const TrialShape shape = is_pointwise ? kPointwiseShape : kRowwiseShape;
  std::vector<at::Tensor> samples;
  samples.reserve(op.operands.size());
  for (const RowOp::Operand& operand : op.operands)
    samples.push_back(sample_for(op, operand, shape));
  const auto run = [&](Range rows) {
    std::vector<at::Tensor> pieces;
    pieces.reserve(samples.size());
    for (const at::Tensor& sample : samples) {
      pieces.push_back(sample.narrow(0, rows.first, rows.count()));
    }
    if (op.is_in_place()) pieces[0] = pieces[0].clone();
    return op.run(pieces, rows);
  };
  at::Tensor in_pieces = run({0, shape.rows});
  const at::Tensor whole = in_pieces.clone();
  for (std::int64_t first = 0; first < shape.rows; first += shape.piece_rows) {
    in_pieces.narrow(0, first, shape.piece_rows).copy_(run({first, first + shape.piece_rows}));
  }
  return whole.scalar_type() == op.type && have_same_bits(whole, in_pieces) &&
         (op.kind() != Separability::kNllLoss || is_loss_the_same(op, in_pieces, samples));
}

}  // namespace

std::int64_t PieceTrials::workspace_bytes(const RowOp& op) {
  constexpr std::int64_t kFewRowsBytes = 192 << 10;
  if (!is_tried_at_real_size(op)) return kFewRowsBytes;
  const std::int64_t elements = width_of(op) + op.rows * (kOverlappingRowStride + 1);
  return kFewRowsBytes + elements * std::int64_t{sizeof(double)};
}

bool PieceTrials::is_untried(const RowOp& op) const {
  return needs_trial(op) && !outcomes_.contains(trial_key(op));
}

bool PieceTrials::passes(const RowOp& op, ManagedDevice& device, const runtime::Warn& warn) {
  if (!is_untried(op)) return !needs_trial(op) || outcomes_.at(trial_key(op));
  bool has_passed = false;
  try {
    has_passed = device.with_retries([&] { return run_trial(op, device); });
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    // The kernel refuses these arguments, and will say so itself.
    return false;
  }
  outcomes_.emplace(trial_key(op), has_passed);
  if (!has_passed && !std::exchange(has_warned_, true)) {
    warn(c10::str(
        op.traits->name, " on ", op.type,
        " gave other bits in pieces on this device, so it runs whole, which takes more memory."));
  }
  return has_passed;
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/pieces/chain.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "runtime/support/hash.h"
#include "torch_ext/pieces/picked_loss.h"
#include "torch_ext/pieces/piece_rows.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

using InputKind = Chain::Input::Kind;

std::int64_t round_up_to(std::int64_t count, std::int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

/// These rows of an operand that no link makes.
at::Tensor piece_of_whole(const RowOp::Operand& operand, const Chain::Input& input,
                          c10::ArrayRef<c10::Storage> sources, Range rows) {
  return input.kind == InputKind::kLiteral
             ? operand.view.piece(operand.literal, operand.view.extent().first, rows)
             : operand.view.piece(TensorView::flat(sources[input.index], operand.view.type()), 0,
                                  rows);
}

}  // namespace

Chain::Chain(ManagedDevice& device, std::vector<Link> links)
    : device_(device),
      links_(std::move(links)),
      last_readers_(links_.size(), links_.size()),
      piece_rows_(last().rows) {
  for (std::size_t link = 0; link < links_.size(); ++link) {
    for (const Input& input : links_[link].inputs) {
      if (input.kind == InputKind::kLink) last_readers_[input.index] = link;
    }
  }
  if (last().kind() == Separability::kNllLoss) {
    finish_bytes_ = device.with_retries([&] { return picked_loss_workspace_bytes(last()); });
  }
}

std::int64_t Chain::widest_row_bytes() const {
  std::int64_t bytes = 0;
  for (const Link& link : links_) bytes = std::max(bytes, link.op->widest_row_bytes());
  return bytes;
}

std::int64_t Chain::moved_bytes() const {
  // Each piece of the result is copied to its place.
  std::int64_t bytes = 2 * last().bytes();
  for (const Link& link : links_) {
    bytes += link.op->bytes();
    if (link.op->kind() == Separability::kNllLoss || link.op->kind() == Separability::kGather)
      continue;
    for (const auto& operand : link.op->operands) bytes += link.op->rows * operand.view.row_bytes();
  }
  return bytes;
}

std::uint64_t Chain::key() const {
  std::uint64_t key = 0;
  for (const Link& link : links_) key = runtime::mix(key, link.op->traits->hash);
  return key;
}

Range Chain::padded(const RowOp& op, Range rows) const {
  const std::int64_t multiple = row_multiple(op, device_);
  const std::int64_t least = least_rows(op, device_);
  const std::int64_t end = std::clamp(rows.first + least, rows.end, op.rows);
  return {std::clamp<std::int64_t>(end - least, 0, rows.first) / multiple * multiple, end};
}

std::int64_t Chain::set_piece_rows(std::int64_t rows) {
  std::int64_t multiple = 1;
  for (const Link& link : links_) multiple = std::max(multiple, row_multiple(*link.op, device_));
  piece_rows_ =
      std::max(rows / multiple * multiple, round_up_to(least_rows(last(), device_), multiple));
  if (rows >= last().rows || piece_rows_ > last().rows) piece_rows_ = last().rows;
  return piece_rows_;
}

std::vector<Range> Chain::pieces() const {
  std::vector<Range> all;
  for (std::int64_t first = 0; first < last().rows; first += piece_rows_) {
    all.push_back({first, std::min(first + piece_rows_, last().rows)});
  }
  return all;
}

std::vector<Range> Chain::needs(Range wanted, bool is_padded) const {
  std::vector<Range> ranges(links_.size());
  ranges.back() = wanted;
  for (std::size_t link = links_.size(); link-- > 0;) {
    const auto& [op, inputs] = links_[link];
    if (ranges[link].count() == 0) continue;
    if (is_padded) ranges[link] = padded(*op, ranges[link]);
    const Range rows = op->operand_rows(ranges[link]);
    for (std::size_t at = 0; at < inputs.size() && rows.count() > 0; ++at) {
      if (inputs[at].kind != InputKind::kLink) continue;
      const Range elements = op->operands[at].view.extent_of(rows);
      const std::int64_t width = links_[inputs[at].index].op->row_elements();
      const Range more{elements.first / width, round_up_to(elements.end, width) / width};
      Range& known = ranges[inputs[at].index];
      known = known.count() == 0
                  ? more
                  : Range{std::min(known.first, more.first), std::max(known.end, more.end)};
    }
  }
  return ranges;
}

std::int64_t Chain::workspace_bytes() const {
  std::int64_t most_bytes = finish_bytes_;
  for (const Range piece : pieces()) {
    const std::vector<Range> ranges = needs(piece, true);
    std::vector<std::int64_t> freed_bytes(links_.size() + 1);
    std::int64_t live_bytes = 0;
    for (std::size_t link = 0; link < links_.size(); ++link) {
      const RowOp& op = *links_[link].op;
      live_bytes += ranges[link].count() * op.row_bytes();
      freed_bytes[last_readers_[link]] += ranges[link].count() * op.row_bytes();
      most_bytes =
          std::max(most_bytes, live_bytes + ranges[link].count() * op.workspace_row_bytes());
      live_bytes -= freed_bytes[link];
    }
  }
  return most_bytes;
}

bool Chain::can_overwrite(std::size_t source) const {
  // Rows that only pad a piece may read anything, since nothing is made of their results.
  for (const Range piece : pieces()) {
    const std::vector<Range> ranges = needs(piece, false);
    for (std::size_t link = 0; link < links_.size(); ++link) {
      const auto& [op, inputs] = links_[link];
      const Range rows = op->operand_rows(ranges[link]);
      for (std::size_t at = 0; at < inputs.size() && rows.count() > 0; ++at) {
        if (inputs[at].kind != InputKind::kSource || inputs[at].index != source) continue;
        const RowView& view = op->operands[at].view;
        // An index that has been written over would be out of range.
        if (!view.is_ascending() || !c10::isFloatingType(view.type())) return false;
        const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(view.type()));
        if (view.extent_of(rows).first * element_bytes < piece.first * last().row_bytes())
          return false;
      }
    }
  }
  return true;
}

at::Tensor Chain::run_link(std::size_t link, c10::ArrayRef<c10::Storage> sources,
                           const std::vector<Range>& ranges, const std::vector<at::Tensor>& made,
                           const at::Tensor& out) const {
  const auto& [op, inputs] = links_[link];
  const Range rows = op->operand_rows(ranges[link]);
  c10::SmallVector<at::Tensor, 3> operands(inputs.size());
  for (std::size_t at = 0; at < inputs.size() && rows.count() > 0; ++at) {
    const std::size_t index = inputs[at].index;
    operands[at] =
        inputs[at].kind == InputKind::kLink
            ? op->operands[at].view.piece(
                  made[index], ranges[index].first * links_[index].op->row_elements(), rows)
            : piece_of_whole(op->operands[at], inputs[at], sources, rows);
  }
  // Other links may want the old contents, and so may another attempt at this one.
  if (op->is_in_place()) operands[0] = operands[0].clone();
  at::Tensor result = op->run(operands, ranges[link], out);
  TORCH_INTERNAL_ASSERT(result.scalar_type() == op->type &&
                            result.numel() == ranges[link].count() * op->row_elements(),
                        "ebbtide: a piece of ", op->traits->name,
                        " is not as foreseen. Pass split_ops=False.");
  return result;
}

torch::jit::Stack Chain::run(c10::ArrayRef<c10::Storage> sources,
                             const c10::Storage& target) const {
  const BareDispatch bare;
  const RowOp& op = last();
  const at::Tensor result =
      target ? TensorView::flat(target, op.type)
                   .narrow(0, 0, op.rows * op.row_elements())
                   .view(op.sizes)
             : device_.with_retries(
                   [&] { return at::empty(op.sizes, at::dtype(op.type).device(op.device)); });
  c10::DimVector sizes{op.rows};
  sizes.append(op.row_sizes);
  const at::Tensor result_rows = result.view(sizes);

  for (const Range piece : result.is_meta() ? std::vector<Range>() : pieces()) {
    const std::vector<Range> ranges = needs(piece, true);
    const at::Tensor place = result_rows.narrow(0, piece.first, piece.count());
    std::vector<at::Tensor> made(links_.size());
    for (std::size_t link = 0; link < links_.size(); ++link) {
      const bool may_write_result = link + 1 == links_.size() && ranges[link] == piece && !target;
      if (ranges[link].count() > 0) {
        made[link] = device_.with_retries([&] {
          return run_link(link, sources, ranges, made, may_write_result ? place : at::Tensor());
        });
      }
      for (const Input& input : links_[link].inputs) {
        if (input.kind == InputKind::kLink && last_readers_[input.index] == link)
          made[input.index].reset();
      }
    }
    if (!made.back().is_same(place)) {
      place.copy_(made.back().narrow(0, piece.first - ranges.back().first, piece.count()));
    }
  }
  if (op.kind() != Separability::kNllLoss) return {result};
  return device_.with_retries([&] {
    return nll_loss_of_picked(
        op, result, piece_of_whole(op.operands[1], links_.back().inputs[1], sources, {0, op.rows}));
  });
}

}  // namespace ebbtide::torch_ext

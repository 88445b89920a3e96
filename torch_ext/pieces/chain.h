#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "torch_ext/device/managed_device.h"
#include "torch_ext/pieces/row_op.h"

namespace ebbtide::torch_ext {

/// Separable ops that feed one another, and that make the last one's result a few rows at a time.
/// It holds none of the storages that it starts from, its sources, so it can serve as a recipe.
class Chain final : public torch::CustomClassHolder {
 public:
  /// Where an operand's storage comes from.
  struct Input {
    enum class Kind : std::uint8_t { kLiteral, kSource, kLink };

    Kind kind = Kind::kLiteral;
    std::size_t index = 0;
  };
  struct Link {
    std::shared_ptr<const RowOp> op;
    /// One for each operand. A link that it reads comes before it, and is read through an ascending
    /// view.
    c10::SmallVector<Input, 3> inputs;
  };

  /// It starts with all rows in one piece. The device must outlive it.
  Chain(ManagedDevice& device, std::vector<Link> links);

  [[nodiscard]] const RowOp& last() const { return *links_.back().op; }
  [[nodiscard]] std::int64_t widest_row_bytes() const;
  /// Read and written by all its kernels.
  [[nodiscard]] std::int64_t moved_bytes() const;
  /// Equal for chains of the same ops.
  [[nodiscard]] std::uint64_t key() const;

  /// It takes the nearest number that keeps the bits, and returns that.
  std::int64_t set_piece_rows(std::int64_t rows);
  /// The most that it takes beside its sources and its result.
  [[nodiscard]] std::int64_t workspace_bytes() const;
  /// Whether each piece has read its part of the source before any piece writes there, if the
  /// result takes the source's place.
  [[nodiscard]] bool can_overwrite(std::size_t source) const;

  /// Returns the last op's results. Given a `target` that is large enough, it writes there instead.
  torch::jit::Stack run(c10::ArrayRef<c10::Storage> sources, const c10::Storage& target = {}) const;

 private:
  /// For each link, the rows that these rows of the result need.
  [[nodiscard]] std::vector<Range> needs(Range wanted, bool is_padded) const;
  [[nodiscard]] Range padded(const RowOp& op, Range rows) const;
  [[nodiscard]] std::vector<Range> pieces() const;
  [[nodiscard]] at::Tensor run_link(std::size_t link, c10::ArrayRef<c10::Storage> sources,
                                    const std::vector<Range>& ranges,
                                    const std::vector<at::Tensor>& made,
                                    const at::Tensor& out) const;

  ManagedDevice& device_;
  std::vector<Link> links_;
  /// For each link, the last one that reads it.
  std::vector<std::size_t> last_readers_;
  std::int64_t piece_rows_;
  std::int64_t finish_bytes_ = 0;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "torch_ext/device/managed_device.h"
#include "torch_ext/device/storage_buffer.h"
#include "torch_ext/ops/op_traits.h"
#include "torch_ext/replay/numeric_flags.h"
#include "torch_ext/replay/random_state.h"

namespace ebbtide::torch_ext {

/// An ATen op with everything that a replay needs, except the contents of its inputs.
class RecordedOp final : public runtime::Kernel {
 public:
  /// One tensor among the arguments.
  struct Slot {
    enum class Source : std::uint8_t {
      kInput,
      /// A number or an empty tensor, kept as it was.
      kLiteral,
      /// Fresh memory, which becomes the first output.
      kFilled,
      /// Zeros, which are thrown away.
      kScratch,
    };

    std::int16_t argument = 0;
    Source source = Source::kInput;
    bool requires_grad = false;
    /// In the argument's list; -1 if it is not a list.
    std::int32_t element = -1;
    /// kInput: which of the recipe's inputs. kFilled and kScratch: the storage's size.
    std::int64_t input_or_bytes = 0;
    TensorView view;
    at::Tensor literal;
  };

  /// Takes the flags that are in force now.
  RecordedOp(ManagedDevice& device, const OpSite& site, std::vector<Slot> slots,
             std::optional<RandomState> random_state, bool writes_input);

  /// The tensor at this position among all result tensors is the recipe's next output.
  void add_output(std::int32_t position, std::int64_t bytes) {
    outputs_.push_back({position, bytes});
  }

  std::vector<std::unique_ptr<runtime::Buffer>> replay(
      std::span<runtime::Buffer* const> inputs) override;

 private:
  struct Output {
    std::int32_t position;
    std::int64_t bytes;
  };
  using Buffers = std::vector<std::unique_ptr<runtime::Buffer>>;

  at::Tensor make_tensor(const Slot& slot, std::span<runtime::Buffer* const> inputs, Buffers& made);
  Buffers run(std::span<runtime::Buffer* const> inputs);

  ManagedDevice& device_;
  c10::OperatorHandle op_;
  const OpTraits& traits_;
  /// With the tensors taken out.
  std::vector<c10::IValue> arguments_;
  std::vector<Slot> slots_;
  c10::SmallVector<Output, 1> outputs_;
  NumericFlags flags_;
  std::optional<RandomState> random_state_;
  bool writes_input_;
};

}  // namespace ebbtide::torch_ext

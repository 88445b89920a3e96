#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "torch_ext/device/managed_device.h"
#include "torch_ext/device/storage_buffer.h"
#include "torch_ext/ops/op_traits.h"
#include "torch_ext/replay/numeric_flags.h"
#include "torch_ext/replay/random_state.h"
#include "torch_ext/state/state_pager.h"
#include "torch_ext/support/calling_thread.h"

namespace ebbtide::torch_ext {

/// An ATen op with everything that a replay needs, except the contents of its inputs.
class RecordedOp final : public runtime::Kernel {
 public:
  /// Where a replay gets one of the tensors among the arguments.
  enum class Source : std::uint8_t {
    kInput,
    /// A number or an empty tensor, kept as it was.
    kLiteral,
    /// Fresh memory, which becomes the first output.
    kFilled,
    /// Zeros, which are thrown away.
    kScratch,
    /// A copy of what it held before the op's first run.
    kSnapshot,
    /// The same storage, whatever it holds by then; see runtime::OpCall::reads_lent_input.
    kLent,
  };

  /// Takes the flags that are in force now. add_tensor must follow for each defined tensor among
  /// the arguments, in their order.
  RecordedOp(ManagedDevice& device, StatePager& pager, const OpSite& site, bool writes_input);

  /// `element` is its place in a list, or -1. For a kInput, `input` is its place in the recipe's.
  void add_tensor(const at::Tensor& tensor, std::int16_t argument, std::int32_t element,
                  Source source, std::int32_t input);
  void set_random_state(const RandomState& state) { random_state_ = state; }
  /// The most that the op adds to an accelerator's memory.
  void set_running_bytes(std::int64_t bytes) { running_bytes_ = bytes; }
  /// The tensor at this position among all result tensors is the recipe's next output.
  void add_output(std::int32_t position, std::int64_t bytes) {
    outputs_.push_back({position, bytes});
  }
  /// The recipe's last output is a clone of the first argument, taken before the op writes it.
  void add_clone_output(std::int64_t bytes) { clone_bytes_ = bytes; }

  runtime::Buffers replay(std::span<runtime::Buffer* const> inputs) override;
  std::int64_t start_up_bytes() override { return device_.replay_start_up_bytes(traits_); }

 private:
  struct Slot {
    /// kInput: its place in the recipe's inputs. kSnapshot and kLent: in `storages_`. Otherwise the
    /// size of its storage.
    std::int64_t input_or_bytes;
    std::int32_t element;
    std::int16_t argument;
    std::int16_t rank;
    Source source;
    c10::ScalarType type;
    bool requires_grad;
    bool is_conjugate;
    bool is_negative;
  };
  struct Output {
    std::int32_t position;
    std::int64_t bytes;
  };

  at::Tensor make_tensor(const Slot& slot, const TensorView& view,
                         std::span<runtime::Buffer* const> inputs, runtime::Buffers& made);
  torch::jit::Stack make_arguments(std::span<runtime::Buffer* const> inputs,
                                   runtime::Buffers& made);
  runtime::Buffers run(std::span<runtime::Buffer* const> inputs);
  runtime::Buffers replay_here(std::span<runtime::Buffer* const> inputs);

  ManagedDevice& device_;
  StatePager& pager_;
  c10::OperatorHandle op_;
  const OpTraits& traits_;
  NumericFlags flags_;
  bool writes_input_;
  /// Some kernels choose their path by it.
  bool has_gradients_ = c10::GradMode::is_enabled();
  /// Set if only that thread knows which kernel ran.
  std::shared_ptr<CallingThread> thread_;
  std::vector<c10::Storage> storages_;
  std::optional<RandomState> random_state_;
  std::int64_t clone_bytes_ = 0;
  std::int64_t running_bytes_ = 0;
  // The inline sizes suit most ops, so that recording one allocates nothing.
  c10::SmallVector<Output, 1> outputs_;
  /// With the tensors of the slots taken out.
  c10::SmallVector<c10::IValue, 5> arguments_;
  c10::SmallVector<Slot, 3> slots_;
  /// For each slot in turn: its offset, its sizes and its strides.
  c10::SmallVector<std::int64_t, 20> geometry_;
};

}  // namespace ebbtide::torch_ext

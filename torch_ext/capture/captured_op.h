#pragma once

#include <ebbtide/mark.h>

#include <memory>
#include <optional>
#include <vector>

#include "torch_ext/replay/recorded_op.h"
#include "torch_ext/step/session.h"

namespace ebbtide::torch_ext {

/// The defined tensors among an op's arguments. Holding them keeps them alive past the op.
struct OpTensors {
  struct Place {
    std::int16_t argument;
    bool is_written;
    bool is_statistic;
    std::int32_t element;
  };

  OpTensors(const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments);

  c10::SmallVector<at::Tensor, 5> all;
  /// Where each of `all` is.
  c10::SmallVector<Place, 5> places;
  c10::SmallVector<at::Tensor, 2> written;
};

/// Runs one op of the program as part of a step, and tells the engine about it.
class CapturedOp {
 public:
  /// Whether the op reads from, or allocates on, the session's device.
  static bool concerns(Session& session, const c10::OperatorHandle& op, const OpTraits& traits,
                       c10::DispatchKeySet keys, const OpTensors& tensors,
                       const torch::jit::Stack& stack);

  CapturedOp(const std::shared_ptr<Session>& session, const c10::OperatorHandle& op,
             const OpTraits& traits, c10::DispatchKeySet keys, const OpTensors& tensors)
      : session_(session), op_(op), traits_(traits), keys_(keys), tensors_(tensors) {}

  void run(torch::jit::Stack& stack);
  /// Throws BudgetError if the running op has called a mode, a subclass or a custom kernel. These
  /// may be Python, through which `cause` would not come back as it is.
  static void fail_if_foreign(const runtime::OverBudget& cause);

 private:
  void expect(const OpSite& site);
  void run_in_step(torch::jit::Stack& stack);
  [[nodiscard]] bool may_coast() const;
  void coast(const OpSite& site, torch::jit::Stack& stack);
  [[nodiscard]] std::optional<RandomState> take_random_state(const OpSite& site) const;
  [[nodiscard]] bool fills_its_storage() const;
  void describe_call(const OpSite& site);
  void add_slot(std::size_t index, runtime::Value* value);
  void run_kernel(torch::jit::Stack& stack);
  void call_kernel(torch::jit::Stack& stack, std::optional<RandomState>& random_state);
  runtime::OpResult adopt_results(const torch::jit::Stack& stack,
                                  std::unique_ptr<RecordedOp> kernel);
  [[nodiscard]] std::uintptr_t owner() const;
  void keep_what_others_may_use(const runtime::Values& outputs);
  [[nodiscard]] std::string describe() const;

  const std::shared_ptr<Session>& session_;
  const c10::OperatorHandle& op_;
  const OpTraits& traits_;
  c10::DispatchKeySet keys_;
  const OpTensors& tensors_;

  runtime::OpCall call_;
  std::vector<RecordedOp::Slot> slots_;
  std::int64_t rows_ = 0;
  Mark mark_ = Mark::kNone;
  bool is_on_home_stream_ = true;
};

}  // namespace ebbtide::torch_ext

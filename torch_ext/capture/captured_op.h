#pragma once

#include <memory>
#include <optional>

#include "torch_ext/capture/op_tensors.h"
#include "torch_ext/capture/saved_tensor.h"
#include "torch_ext/ops/marks.h"
#include "torch_ext/pieces/row_op.h"
#include "torch_ext/replay/recorded_op.h"
#include "torch_ext/step/session.h"

namespace ebbtide::torch_ext {

/// Runs one op of the program as part of a step, and tells the engine about it.
class CapturedOp {
 public:
  /// Whether the op reads from, or allocates on, the session's device.
  static bool concerns(Session& session, const Invocation& invocation, const OpTensors& tensors);

  CapturedOp(const std::shared_ptr<Session>& session, Invocation& invocation,
             const OpTensors& tensors, const StatedCosts* stated = nullptr)
      : session_(session),
        invocation_(invocation),
        traits_(invocation.traits),
        tensors_(tensors),
        stated_(stated) {}

  void run();
  /// Throws BudgetError if the running op has called a mode, a subclass or a custom kernel. These
  /// may be Python, through which `cause` would not come back as it is.
  static void fail_if_foreign(const runtime::OverBudget& cause);

 private:
  /// Where a replay gets one of OpTensors::all.
  struct Origin {
    RecordedOp::Source source;
    std::int32_t input = 0;
  };

  void run_in_step();
  [[nodiscard]] bool cannot_be_taken_back() const;
  /// Returns false, having done nothing, if the step can no longer be only watched.
  bool run_watched(const OpSite& site);
  void run_logged(OpSite& site);
  [[nodiscard]] RandomState take_random_state(const OpSite& site) const;
  [[nodiscard]] bool fills_its_storage() const;
  void describe_call(const OpSite& site);
  [[nodiscard]] const char* find_obstacle(const OpSite& site, Mark mark);
  void forbid_replay(const char* obstacle);
  /// Returns true if the tensor is one of FSDP's gathered weights.
  bool describe_sharded(const runtime::Value& value);
  [[nodiscard]] bool may_be_written_by_kernel(const at::Tensor& tensor,
                                              const OpTensors::Place& place,
                                              const runtime::Value& value) const;
  void note_provenance(const runtime::OpResult& result);
  Origin describe_tensor(const at::Tensor& tensor, const OpTensors::Place& place);
  void describe_read(const at::Tensor& tensor, const OpTensors::Place& place, runtime::Value& value,
                     bool is_first_read);
  [[nodiscard]] std::int64_t copied_bytes() const;
  runtime::Pooled<RecordedOp> record(const OpSite& site);
  void run_kernel();
  void launch(std::optional<RandomState>& random_state, bool is_measured);
  std::int64_t adopt_results(const DeferredSaves& saves, RecordedOp* kernel,
                             runtime::OpResult& result);
  [[nodiscard]] runtime::OpDetail detail(std::int64_t output_bytes) const;
  void keep_what_others_may_use(const runtime::Values& outputs);
  [[nodiscard]] std::string describe() const;

  const std::shared_ptr<Session>& session_;
  Invocation& invocation_;
  const OpTraits& traits_;
  const OpTensors& tensors_;
  const StatedCosts* stated_;

  runtime::OpCall call_;
  c10::SmallVector<Origin, 5> origins_;
  /// The room that it probably needs, on an accelerator.
  std::int64_t likely_bytes_ = 0;
  /// See find_sliceable_rows.
  std::shared_ptr<const RowOp> sliceable_;
  bool is_on_home_stream_ = true;
  bool has_gradients_ = c10::GradMode::is_enabled();
  /// Gradients are off, so its caller may be a custom kernel, but it may be replayed all the same.
  bool is_among_kernels_ = false;
  /// See runtime::Provenance.
  const char* obstacle_ = nullptr;
};

}  // namespace ebbtide::torch_ext

#include "torch_ext/capture/captured_op.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "runtime/support/hash.h"
#include "runtime/support/scope_exit.h"
#include "torch_ext/capture/saved_tensor.h"
#include "torch_ext/ops/marks.h"
#include "torch_ext/ops/op_work.h"
#include "torch_ext/replay/sliced_op.h"
#include "torch_ext/support/torch_internals.h"
#include "torch_ext/trace/tracer.h"

namespace ebbtide::torch_ext {
namespace {

using Source = RecordedOp::Slot::Source;

/// The op whose kernel this thread is in, if that may run code that is not torch's own.
thread_local const CapturedOp* foreign_op = nullptr;

std::int64_t storage_bytes(const at::Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.storage().nbytes());
}

/// Adds the value unless it is there, and returns where it is.
std::int64_t add_once(runtime::Values& values, runtime::Value& value) {
  const auto found = std::ranges::find(values, &value);
  if (found != values.end()) return found - values.begin();
  values.push_back(&value);
  return std::ssize(values) - 1;
}

}  // namespace

OpTensors::OpTensors(const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments) {
  const bool has_statistics = updates_statistics(traits, arguments);
  for (std::size_t argument = 0; argument < arguments.size(); ++argument) {
    const bool is_statistic = has_statistics && std::ranges::count(traits.statistics, argument) > 0;
    const bool is_written = is_statistic || std::ranges::count(traits.written, argument) > 0;
    for_each_tensor(arguments[argument], [&](const at::Tensor& tensor, int element) {
      if (!tensor.defined()) return;
      all.push_back(tensor);
      places.push_back({static_cast<std::int16_t>(argument), is_written, is_statistic, element});
      if (is_written) written.push_back(tensor);
    });
  }
}

bool CapturedOp::concerns(Session& session, const c10::OperatorHandle& op, const OpTraits& traits,
                          c10::DispatchKeySet keys, const OpTensors& tensors,
                          const torch::jit::Stack& stack) {
  const c10::Device device = session.device().torch_device();
  const bool is_python = keys.has(c10::DispatchKey::Python);
  // Fake tensors claim a device too.
  const auto is_here = [&](const at::Tensor& t) {
    return t.device() == device && (!is_python || is_plain(t));
  };
  if (std::ranges::any_of(tensors.all, is_here)) return true;
  if (is_python) return false;
  if (traits.device < 0) return tensors.all.empty() && device.is_cpu();
  const c10::IValue& target =
      torch::jit::last(stack, op.schema().arguments().size())[traits.device];
  if (!target.isDevice()) return tensors.all.empty() && device.is_cpu();
  return target.toDevice() == device || target.toDevice() == c10::Device(device.type());
}

void CapturedOp::run(torch::jit::Stack& stack) {
  const Session::Lock lock(*session_);
  if (!session_->is_in_step()) return op_.redispatchBoxed(keys_, &stack);
  const bool was_onednn_on = at::globalContext().userEnabledMkldnn();
  try {
    run_in_step(stack);
  } catch (const runtime::OverBudget& cause) {
    // Some kernels answer any exception by turning oneDNN off for good.
    if (was_onednn_on) at::globalContext().setUserEnabledMkldnn(true);
    session_->fail(cause, describe());
  }
}

void CapturedOp::run_in_step(torch::jit::Stack& stack) {
  runtime::Engine& engine = session_->engine();
  ManagedDevice& device = session_->device();
  const OpSite site{op_, traits_, torch::jit::last(stack, op_.schema().arguments().size()),
                    engine.is_following_plan(), engine.wants_times()};
  refuse_graph_capture(device.torch_device());
  is_on_home_stream_ = device.is_on_home_stream();
  rows_ = independent_rows(traits_, keys_, site.arguments);
  expect(site);
  if (engine.coasting().is_on() && may_coast()) return coast(site, stack);
  if (engine.coasting().is_on()) engine.coasting().give_up();

  describe_call(site);
  engine.begin_op(call_);
  if (!c10::GradMode::is_enabled()) {
    for (runtime::Value* written : call_.writes) written->is_foreign = true;
  }
  // Replays and copies of old contents, which the program knows nothing of, must read first.
  if (!call_.writes.empty()) device.follow_home_stream();

  DeferredSaves saves(session_);
  std::unique_ptr<RecordedOp> kernel;
  const bool is_random = draws_random_numbers(traits_, site.arguments);
  try {
    if (site.is_planned && !engine.is_following_plan()) {
      expect({op_, traits_, site.arguments, false, site.wants_time});
      engine.make_room_for(call_);
    }
    std::unique_lock<std::recursive_mutex> turn;
    if (is_random) turn = RandomState::take_turn();
    std::optional<RandomState> random_state = is_random ? take_random_state(site) : std::nullopt;
    if (call_.is_replayable) {
      kernel = std::make_unique<RecordedOp>(device, site, std::move(slots_), random_state,
                                            call_.overwritten != nullptr);
    }
    call_kernel(stack, random_state);
  } catch (...) {
    engine.end_op(call_, {});
    throw;
  }

  runtime::OpResult result = adopt_results(stack, std::move(kernel));
  // Another thread can draw between the snapshot and the op. On the CPU that is cheap to notice.
  result.is_checked = is_random && device.torch_device().is_cpu();
  const runtime::Values outputs = result.outputs;
  engine.end_op(call_, std::move(result));
  keep_what_others_may_use(outputs);
  saves.hand_over();
}

void CapturedOp::expect(const OpSite& site) {
  const OpExpectation expectation = session_->device().expect_op(site);
  call_.likely_bytes = expectation.likely_bytes;
  call_.certain_bytes = expectation.certain_bytes;
}

/// For a replay, or for another attempt after an accelerator has run out.
std::optional<RandomState> CapturedOp::take_random_state(const OpSite& site) const {
  const c10::Device device = session_->device().torch_device();
  if (device.is_meta() || (!call_.is_replayable && device.is_cpu())) return std::nullopt;
  const bool is_given = traits_.generator >= 0 && site.arguments[traits_.generator].isGenerator();
  return RandomState(is_given ? site.arguments[traits_.generator].toGenerator() : at::Generator(),
                     device);
}

bool CapturedOp::may_coast() const {
  return is_on_home_stream_ && !traits_.is_collective &&
         (call_.likely_bytes == 0 || session_->engine().keeper().has_room(call_.likely_bytes));
}

void CapturedOp::coast(const OpSite& site, torch::jit::Stack& stack) {
  for (const at::Tensor& tensor : tensors_.all) session_->note_read(tensor);
  ManagedDevice& device = session_->device();
  std::unique_lock<std::recursive_mutex> turn;
  std::optional<RandomState> random_state;
  if (draws_random_numbers(traits_, site.arguments)) {
    turn = RandomState::take_turn();
    random_state = take_random_state(site);
  }
  if (device.torch_device().is_cpu()) return run_kernel(stack);
  call_kernel(stack, random_state);
  if (const auto peak_bytes = device.finish_op(0).peak_bytes) {
    session_->engine().keeper().note_peak(*peak_bytes);
  }
}

bool CapturedOp::fills_its_storage() const {
  if (!traits_.fills || tensors_.written.size() != 1) return false;
  const at::Tensor& target = tensors_.written.front();
  const auto aliases_target = [&](const at::Tensor& tensor) { return tensor.is_alias_of(target); };
  return session_->holdings().manages(target) && target.is_non_overlapping_and_dense() &&
         target.nbytes() == target.storage().nbytes() &&
         std::ranges::all_of(tensors_.all, is_plain) &&
         std::ranges::count_if(tensors_.all, aliases_target) == 1;
}

void CapturedOp::describe_call(const OpSite& site) {
  ManagedDevice& device = session_->device();
  mark_ = current_mark();
  const bool has_gradients = c10::GradMode::is_enabled();
  call_.name = traits_.name;
  call_.hash = runtime::mix(traits_.hash, 2 * static_cast<int>(mark_) + (has_gradients ? 1 : 0));
  call_.is_backward = is_in_backward();
  // With gradients off this may be a custom Function, which is free to write through pointers.
  call_.is_replayable =
      has_gradients && mark_ == Mark::kNone && is_on_home_stream_ && is_plain_dispatch(keys_) &&
      is_repeatable(traits_, device.kind() == planner::DeviceKind::kCpu, site.arguments);
  call_.fills = call_.is_replayable && fills_its_storage();
  if (call_.is_replayable) slots_.reserve(tensors_.all.size());

  int written_inputs = 0;
  for (std::size_t index = 0; index < tensors_.all.size(); ++index) {
    const at::Tensor& tensor = tensors_.all[index];
    const OpTensors::Place& place = tensors_.places[index];
    call_.hash = runtime::mix(
        call_.hash, 2 * static_cast<int>(tensor.scalar_type()) + (tensor.requires_grad() ? 1 : 0));
    const bool is_managed =
        !tensor.unsafeGetTensorImpl()->is_wrapped_number() && session_->holdings().manages(tensor);
    runtime::Value* value = is_managed ? &session_->value_of(tensor) : nullptr;
    if (value != nullptr && session_->is_sharded() && (value->is_weight || value->is_foreign)) {
      call_.is_replayable = false;
    }
    if (value != nullptr && place.is_written) add_once(call_.writes, *value);
    if (place.is_written && !place.is_statistic) {
      // An out= argument may be resized, and a weight's history is not the step's to keep.
      const bool is_out = op_.schema().arguments()[place.argument].is_out();
      if (++written_inputs > 1 || value == nullptr || value->is_weight || is_out) {
        call_.is_replayable = false;
      }
    }
    add_slot(index, value);
  }
  const auto is_written = [&](runtime::Value* value) {
    return std::ranges::count(call_.writes, value) > 0;
  };
  if (std::ranges::count_if(call_.reads, is_written) > written_inputs) call_.is_replayable = false;
}

/// `value` is null for a tensor that is not managed.
void CapturedOp::add_slot(std::size_t index, runtime::Value* value) {
  const at::Tensor& tensor = tensors_.all[index];
  const OpTensors::Place& place = tensors_.places[index];
  RecordedOp::Slot slot{.argument = place.argument, .element = place.element};
  if (value == nullptr) {
    const bool is_number = tensor.is_cpu() && tensor.dim() == 0;
    if (!is_plain(tensor) || (!is_number && tensor.numel() > 0)) call_.is_replayable = false;
    if (!call_.is_replayable) return;
    slot.source = Source::kLiteral;
    const BareDispatch bare;
    // A wrapped number belongs to this call alone. Any other may be changed later.
    slot.literal = tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  } else if (place.is_statistic || (place.is_written && call_.fills)) {
    slot.source = place.is_statistic ? Source::kScratch : Source::kFilled;
    slot.input_or_bytes = storage_bytes(tensor);
  } else {
    slot.input_or_bytes = add_once(call_.reads, *value);
  }
  if (!call_.is_replayable) return;
  if (value != nullptr) {
    slot.view = TensorView(tensor);
    slot.requires_grad = tensor.requires_grad();
  }
  slots_.push_back(std::move(slot));
}

void CapturedOp::run_kernel(torch::jit::Stack& stack) {
  const bool is_foreign =
      keys_.has(c10::DispatchKey::Python) || !traits_.name.starts_with("aten::");
  const runtime::ScopeExit restore(
      [outer = std::exchange(foreign_op, is_foreign ? this : nullptr)] { foreign_op = outer; });
  if (rows_ == 0 || !run_in_slices(rows_, stack)) op_.redispatchBoxed(keys_, &stack);
}

void CapturedOp::fail_if_foreign(const runtime::OverBudget& cause) {
  if (foreign_op != nullptr) foreign_op->session_->fail(cause, foreign_op->describe());
}

void CapturedOp::call_kernel(torch::jit::Stack& stack, std::optional<RandomState>& random_state) {
  ManagedDevice& device = session_->device();
  const auto launch = [&, id = session_->engine().op_count() - 1] {
    device.start_op(id);
    run_kernel(stack);
  };
  // The CPU allocator tries again by itself.
  if (!device.is_accelerator()) return launch();
  // An op that may have written, or that is not torch's own, cannot be run twice. So its memory is
  // found first, and left in the allocator's cache.
  const auto writes_more_than_statistics = [](const OpTensors::Place& place) {
    return place.is_written && !place.is_statistic;
  };
  if (!traits_.name.starts_with("aten::") ||
      std::ranges::any_of(tensors_.places, writes_more_than_statistics)) {
    if (call_.likely_bytes > 0 && session_->engine().keeper().has_room(call_.likely_bytes)) {
      device.try_to_cache(call_.likely_bytes);
    }
    return launch();
  }
  // Batch norm may have updated its statistics by the time that it runs out.
  c10::SmallVector<at::Tensor, 2> statistics;
  for (const at::Tensor& statistic : tensors_.written) {
    const BareDispatch bare;
    statistics.push_back(device.with_retries([&] { return statistic.clone(); }));
  }
  const torch::jit::Stack arguments = stack;
  bool is_retry = false;
  device.with_retries([&] {
    if (std::exchange(is_retry, true)) {
      stack = arguments;
      if (random_state) random_state->rewind();
      const BareDispatch bare;
      for (std::size_t at = 0; at < statistics.size(); ++at)
        tensors_.written[at].copy_(statistics[at]);
    }
    launch();
  });
}

runtime::OpResult CapturedOp::adopt_results(const torch::jit::Stack& stack,
                                            std::unique_ptr<RecordedOp> kernel) {
  runtime::Engine& engine = session_->engine();
  runtime::OpResult result;
  std::int64_t output_bytes = 0;
  std::int32_t position = -1;
  const auto results = torch::jit::last(stack, op_.schema().returns().size());
  for (const c10::IValue& returned : results) {
    for_each_tensor(returned, [&](const at::Tensor& tensor, int) {
      ++position;
      if (!session_->holdings().manages(tensor) ||
          engine.residency().find(identity_of(tensor)) != nullptr) {
        return;
      }
      // Only an op that is not replayed can return memory that was there before.
      if (!kernel) engine.note_late_bytes(session_->device().charge(tensor.storage()));
      result.outputs.push_back(&session_->adopt(tensor, false));
      if (kernel) kernel->add_output(position, storage_bytes(tensor));
      if (!is_on_home_stream_) session_->device().take_in(tensor.storage());
      output_bytes += storage_bytes(tensor);
    });
  }
  const OpMeasurement measured = session_->device().finish_op(output_bytes);
  if (measured.peak_bytes) engine.keeper().note_peak(*measured.peak_bytes);
  result.seconds = measured.seconds;
  result.rise_bytes = measured.rise_bytes;
  result.kernel = std::move(kernel);
  for (const at::Tensor& target : tensors_.written) output_bytes += element_bytes(target);
  result.detail = {work_of(traits_, tensors_.all, results, output_bytes), owner()};
  result.detail.work.rows = static_cast<std::int32_t>(std::min<std::int64_t>(rows_, INT32_MAX));
  return result;
}

/// The module that a tracer says it is in, or else the first weight that it reads.
std::uintptr_t CapturedOp::owner() const {
  const Tracer* tracer = Tracer::current();
  if (tracer != nullptr && !call_.is_backward) return tracer->module();
  const auto weight = std::ranges::find_if(
      call_.reads, [](const runtime::Value* value) { return value->is_weight; });
  return weight == call_.reads.end()
             ? 0
             : reinterpret_cast<std::uintptr_t>((*weight)->buffer->identity());
}

void CapturedOp::keep_what_others_may_use(const runtime::Values& outputs) {
  // Another stream, or another process, may be using these when the step's own stream is done.
  if (is_on_home_stream_ && !traits_.is_collective) return;
  for (const runtime::Values* values :
       {&std::as_const(call_).reads, &std::as_const(call_).writes, &outputs}) {
    for (runtime::Value* value : *values) {
      if (value->is_with_program) session_->engine().restrict(*value, planner::Placement::kDevice);
    }
  }
}

std::string CapturedOp::describe() const {
  constexpr std::size_t kMostShapes = 6;
  std::string text = traits_.name;
  for (std::size_t index = 0; index < std::min(tensors_.all.size(), kMostShapes); ++index) {
    const at::Tensor& tensor = tensors_.all[index];
    text += index == 0 ? " on " : ", ";
    text += tensor.is_nested() ? "a nested tensor" : c10::str(tensor.sym_sizes());
  }
  return text + (is_in_backward() ? " in backward" : "");
}

}  // namespace ebbtide::torch_ext

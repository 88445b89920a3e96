#include "torch_ext/capture/captured_op.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "runtime/support/scope_exit.h"
#include "torch_ext/capture/gathered_weights.h"
#include "torch_ext/capture/retried_saves.h"
#include "torch_ext/capture/stand_in.h"
#include "torch_ext/ops/marks.h"
#include "torch_ext/ops/op_work.h"
#include "torch_ext/pieces/sliced_op.h"
#include "torch_ext/support/storage_guards.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

using Source = RecordedOp::Source;

// The bits of an op's key that each of its tensors moves the rest by.
constexpr int kKeyBitsPerTensor = 9;

/// The op whose kernel this thread is in, if that may run code that is not torch's own.
thread_local const CapturedOp* foreign_op = nullptr;

/// Adds the value unless it is there, and returns where it is.
std::int32_t add_once(runtime::Values& values, runtime::Value& value) {
  const auto found = std::ranges::find(values, &value);
  if (found != values.end()) return found - values.begin();
  values.push_back(&value);
  return std::ssize(values) - 1;
}

bool covers_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

/// Whether an op that has run out of memory has changed nothing but batch norm's statistics.
bool can_run_again(const OpTraits& traits, const OpTensors& tensors) {
  if (is_under_dispatch_mode()) return false;
  if (traits.workspace == WorkspaceClass::kRnn) return true;
  const auto writes_more_than_statistics = [](const OpTensors::Place& place) {
    return place.is_written && !place.is_statistic;
  };
  return traits.is_aten && traits.workspace != WorkspaceClass::kRnnBackward &&
         std::ranges::none_of(tensors.places, writes_more_than_statistics);
}

}  // namespace

bool CapturedOp::concerns(Session& session, const Invocation& invocation,
                          const OpTensors& tensors) {
  const OpTraits& traits = invocation.traits;
  const c10::Device device = session.device().torch_device();
  const bool is_python = invocation.keys.has(c10::DispatchKey::Python);
  // Fake tensors claim a device too.
  const auto is_here = [&](const at::Tensor& t) {
    return t.device() == device && (!is_python || is_plain(t));
  };
  if (std::ranges::any_of(tensors.all, is_here)) return true;
  if (is_python) return false;
  if (traits.device < 0) return tensors.all.empty() && device.is_cpu();
  const c10::IValue& target = invocation.arguments[traits.device];
  if (!target.isDevice()) return tensors.all.empty() && device.is_cpu();
  return target.toDevice() == device || target.toDevice() == c10::Device(device.type());
}

void CapturedOp::run() {
  const Session::Lock lock(*session_);
  if (!session_->is_in_step()) return invocation_.run();
  const StatePager::Lease lease(session_->state().pager(), tensors_.all);
  const bool serves_kernel = traits_.arithmetic == OpTraits::Arithmetic::kNothing &&
                             !c10::GradMode::is_enabled() && !is_accumulating_gradient();
  const runtime::ScopeExit restore([&, outer = session_->set_serves_kernel(serves_kernel)] {
    session_->set_serves_kernel(outer);
  });
  const bool was_onednn_on = at::globalContext().userEnabledMkldnn();
  try {
    run_in_step();
  } catch (const runtime::OverBudget& cause) {
    // Some kernels answer any exception by turning oneDNN off for good.
    if (was_onednn_on) at::globalContext().setUserEnabledMkldnn(true);
    const bool is_separable = traits_.separability != Separability::kNone;
    session_->fail(cause, describe(),
                   is_separable ? Session::Failure::kSeparableOp : Session::Failure::kOther);
  } catch (const c10::OutOfMemoryError& error) {
    session_->fail_if_budget_is_the_device(error, likely_bytes_, describe());
    throw;
  }
}

void CapturedOp::run_in_step() {
  runtime::Engine& engine = session_->engine();
  ManagedDevice& device = session_->device();
  OpSite site{invocation_.op, traits_, invocation_.arguments, {}, false, stated_};
  if (engine.has_unchecked_replays() && cannot_be_taken_back()) session_->check_replays(true);
  if (device.is_accelerator()) {
    is_on_home_stream_ = device.is_on_home_stream();
    // Asking takes a call into the driver. A capture is mostly on a stream of its own, and is
    // otherwise noticed before the runtime itself gives the device any work.
    if (!is_on_home_stream_ || !(engine.is_watched() || engine.is_next_op_without_action())) {
      refuse_graph_capture(device.torch_device());
    }
    call_.argument_size = has_erratic_size(traits_) ? std::numeric_limits<float>::infinity()
                                                    : argument_size_of(site.arguments);
    if (stated_ != nullptr)
      call_.argument_size += static_cast<float>(stated_->output_bytes + stated_->workspace_bytes);
  }
  device.note_op(traits_.hash + std::bit_cast<std::uint32_t>(call_.argument_size));
  if (traits_.is_sliceable) sliceable_ = find_sliceable_rows(invocation_, device);
  if (!engine.is_watched() || !run_watched(site)) run_logged(site);
}

/// It hands gradients to other ranks, or changes a weight.
bool CapturedOp::cannot_be_taken_back() const {
  const auto is_trained = [&](const at::Tensor& tensor) {
    return is_plain(tensor) && session_->holdings().is_trained(identity_of(tensor));
  };
  return (!traits_.is_aten && traits_.name.find("c10d") != std::string::npos) ||
         std::ranges::any_of(tensors_.written, is_trained);
}

bool CapturedOp::run_watched(const OpSite& site) {
  using Admission = runtime::Engine::Admission;
  runtime::Engine& engine = session_->engine();
  ManagedDevice& device = session_->device();
  if (!is_on_home_stream_ || traits_.is_collective) {
    engine.stop_watching();
    return false;
  }
  Admission admission = Admission::kAsItIs;
  if (device.is_accelerator()) {
    const OpExpectation expectation = device.expect_op(site);
    likely_bytes_ = expectation.likely_bytes;
    admission = engine.admit_watched_op(expectation);
    if (admission != Admission::kAsItIs) refuse_graph_capture(device.torch_device());
    if (admission == Admission::kRefused) return false;
  }
  for (const at::Tensor& tensor : tensors_.all) session_->note_read(tensor);
  std::unique_lock<std::recursive_mutex> turn;
  std::optional<RandomState> random_state;
  if (draws_random_numbers(traits_, site.arguments)) {
    turn = RandomState::take_turn();
    if (device.is_accelerator()) random_state = take_random_state(site);
  }
  launch(random_state, admission == Admission::kMeasured);
  if (admission == Admission::kMeasured)
    engine.note_peak(device.finish_op(0).peak_bytes.value_or(0));
  return true;
}

void CapturedOp::run_logged(OpSite& site) {
  runtime::Engine& engine = session_->engine();
  ManagedDevice& device = session_->device();
  describe_call(site);
  engine.begin_op(call_);
  if (!call_.writes.empty()) {
    // On a single rank, FSDP fills its weights with gradients on.
    if ((!has_gradients_ || session_->is_sharded()) && !call_.is_replayable) {
      for (runtime::Value* written : call_.writes) written->is_foreign = true;
    }
    // Replays and copies of old contents, which the program knows nothing of, must read first.
    if (!is_on_home_stream_) device.follow_home_stream();
  }

  DeferredSaves saves(session_);
  runtime::OpResult result;
  runtime::Pooled<RecordedOp> kernel;
  try {
    likely_bytes_ = call_.planned_bytes.value_or(0);
    if (!call_.is_foreseen) {
      site.planned_bytes = call_.planned_bytes;
      site.wants_time = call_.wants_time;
      OpExpectation expectation = device.expect_op(site);
      likely_bytes_ = expectation.likely_bytes;
      expectation.likely_bytes += copied_bytes();
      engine.make_room(expectation);
    }
    if (call_.is_replayable) kernel = record(site);
    std::unique_lock<std::recursive_mutex> turn;
    std::optional<RandomState> random_state;
    if (draws_random_numbers(traits_, site.arguments)) {
      turn = RandomState::take_turn();
      const bool is_on_cpu = device.torch_device().is_cpu();
      if (device.is_accelerator() || (kernel && is_on_cpu)) random_state = take_random_state(site);
      if (kernel && random_state) kernel->set_random_state(*random_state);
    }
    launch(random_state, !call_.is_foreseen);
  } catch (...) {
    engine.end_op(call_, result);
    throw;
  }

  const std::int64_t output_bytes = adopt_results(saves, kernel.get(), result);
  note_provenance(result);
  if (call_.is_backward && has_gradients_)
    session_->reruns().note_op(output_bytes, traits_.is_heavy);
  if (!call_.is_foreseen) result.measured = device.finish_op(output_bytes);
  // The measurement starts after those copies, and a replay makes its own.
  if (!call_.is_foreseen && result.measured.rise_bytes)
    *result.measured.rise_bytes += copied_bytes();
  if (call_.wants_detail) result.detail = detail(output_bytes);
  if (kernel && device.trusts_replay_of(traits_)) {
    kernel->set_running_bytes(result.measured.rise_bytes.value_or(likely_bytes_));
    result.kernel = std::move(kernel);
  }
  engine.end_op(call_, result);
  if (!is_on_home_stream_ || traits_.is_collective) keep_what_others_may_use(result.outputs);
  saves.hand_over();
}

/// For a replay, or for another attempt after an accelerator has run out.
RandomState CapturedOp::take_random_state(const OpSite& site) const {
  const bool is_given = traits_.generator >= 0 && site.arguments[traits_.generator].isGenerator();
  return {is_given ? site.arguments[traits_.generator].toGenerator() : at::Generator(),
          session_->device().torch_device()};
}

bool CapturedOp::fills_its_storage() const {
  if (!traits_.fills || tensors_.written.size() != 1) return false;
  const at::Tensor& target = tensors_.written.front();
  const auto aliases_target = [&](const at::Tensor& tensor) { return tensor.is_alias_of(target); };
  return session_->holdings().manages(target) && covers_its_storage(target) &&
         std::ranges::all_of(tensors_.all, is_plain) &&
         std::ranges::count_if(tensors_.all, aliases_target) == 1;
}

const char* CapturedOp::find_obstacle(const OpSite& site, Mark mark) {
  const ManagedDevice& device = session_->device();
  const Repeatability repeatability =
      repeatability_now(traits_, device.kind() == planner::DeviceKind::kCpu, site.arguments);
  // A trace has no bits to compare, and takes a trial for passed.
  call_.needs_trial =
      repeatability == Repeatability::kAfterTrial && !device.torch_device().is_meta();
  if (mark != Mark::kNone) return kIsMarked;
  if (!traits_.is_aten) return "is a custom op";
  if (traits_.arithmetic == OpTraits::Arithmetic::kNothing)
    return "leaves its memory to a custom kernel";
  if (!has_gradients_ && !is_among_kernels_) {
    if (call_.is_backward) return kIsOfBackward;
    return session_->verifies() ? "ran with gradients off" : kIsUnverified;
  }
  if (!is_on_home_stream_) return "ran on another stream";
  if (!is_plain_dispatch(invocation_.keys)) return "ran under a dispatch mode or on a subclass";
  // So many backward kernels add with atomics that one good trial proves too little. And only a
  // thread that calls backward can be asked to repeat its benchmark's choice.
  const bool is_doubtful =
      call_.is_backward &&
      (!traits_.is_classed || (device.is_accelerator() && is_benchmarked(traits_)));
  if (repeatability == Repeatability::kNever || is_doubtful)
    return "may not give the same bits twice";
  return nullptr;
}

void CapturedOp::forbid_replay(const char* obstacle) {
  if (std::exchange(call_.is_replayable, false)) obstacle_ = obstacle;
}

bool CapturedOp::describe_sharded(const runtime::Value& value) {
  if (!has_gradients_ && !tensors_.written.empty()) forbid_replay("may be FSDP's own");
  if (!value.is_weight && !value.is_foreign) return false;
  if (tensors_.written.empty() && GatheredWeights::has(value.identity)) return true;
  // Whatever FSDP frees, an op has filled.
  if (!GatheredWeights::is_any_entered() || GatheredWeights::has(value.identity) ||
      value.provenance.op_name != nullptr) {
    forbid_replay("reads what FSDP may free");
  }
  return false;
}

bool CapturedOp::may_be_written_by_kernel(const at::Tensor& tensor, const OpTensors::Place& place,
                                          const runtime::Value& value) const {
  if (tensor.is_meta() || place.is_statistic) return false;
  if (place.is_written && !is_pointer_untaken(*tensor.storage().unsafeGetStorageImpl()))
    return true;
  const bool is_filled = place.is_written && call_.fills;
  return value.provenance.may_be_kernels_buffer && !tensor.requires_grad() && !is_filled;
}

void CapturedOp::describe_call(const OpSite& site) {
  const Mark mark = current_mark();
  call_.name = traits_.name;
  call_.kind = traits_.hash;
  call_.key = traits_.hash + 2 * static_cast<std::uint64_t>(mark) + (has_gradients_ ? 1 : 0);
  if (stated_ != nullptr) call_.key += stated_->key;
  call_.is_backward = is_in_backward();
  call_.may_serve_kernel = !has_gradients_ && traits_.arithmetic == OpTraits::Arithmetic::kNothing;
  is_among_kernels_ = !has_gradients_ && session_->may_replay_without_gradients();
  obstacle_ = find_obstacle(site, mark);
  call_.is_replayable = obstacle_ == nullptr;
  call_.fills = call_.is_replayable && fills_its_storage();
  for (std::size_t index = 0; index < tensors_.all.size(); ++index) {
    origins_.push_back(describe_tensor(tensors_.all[index], tensors_.places[index]));
  }
  if (tensors_.written.empty()) return;

  const auto is_input = [](const auto& place) { return place.is_written && !place.is_statistic; };
  const auto is_written = [&](runtime::Value* value) {
    return std::ranges::count(call_.writes, value) > 0;
  };
  const auto written_inputs = std::ranges::count_if(tensors_.places, is_input);
  if (written_inputs > 1 || std::ranges::count_if(call_.reads, is_written) > written_inputs) {
    forbid_replay("writes several tensors");
  }
  std::erase_if(call_.partial_reads, [&](const auto& part) { return is_written(part.value); });
}

CapturedOp::Origin CapturedOp::describe_tensor(const at::Tensor& tensor,
                                               const OpTensors::Place& place) {
  const bool is_managed =
      !tensor.unsafeGetTensorImpl()->is_wrapped_number() && session_->holdings().manages(tensor);
  runtime::Value* value = is_managed ? &session_->value_of(tensor) : nullptr;
  const bool has_gradient = value != nullptr && value->has_gradient;
  call_.key = std::rotl(call_.key, kKeyBitsPerTensor) +
              4 * static_cast<std::uint64_t>(tensor.scalar_type()) +
              (tensor.requires_grad() ? 2 : 0) + (has_gradient ? 1 : 0);
  if (value == nullptr) {
    const bool is_number = tensor.is_cpu() && tensor.dim() == 0;
    if (!is_plain(tensor) || (!is_number && tensor.numel() > 0) ||
        (place.is_written && !place.is_statistic)) {
      forbid_replay("uses a tensor that is not plain, or is on another device");
    }
    return {Source::kLiteral};
  }
  if (value->is_weight) session_->note_weight_read(value->identity);
  // The next gather will not bring that write back.
  if (session_->is_sharded() && place.is_written) GatheredWeights::forget(value->identity);
  if (session_->is_sharded() && describe_sharded(*value) && call_.is_replayable) {
    call_.reads_lent_input = true;
    return {Source::kLent};
  }
  if (is_among_kernels_ && may_be_written_by_kernel(tensor, place, *value)) {
    forbid_replay("uses memory that a custom kernel may write");
  }
  if (place.is_written) {
    add_once(call_.writes, *value);
    if (place.is_statistic)
      return {traits_.reads_statistics ? Source::kSnapshot : Source::kScratch};
    // An out= argument may be resized, and a weight's history is not the step's to keep.
    if (value->is_weight || invocation_.op.schema().arguments()[place.argument].is_out()) {
      forbid_replay("writes a weight or an out= argument");
    }
    if (call_.fills) return {Source::kFilled};
  }
  const std::size_t earlier_reads = call_.reads.size();
  const std::int32_t input = add_once(call_.reads, *value);
  if (call_.is_replayable && has_large_storage(tensor)) {
    describe_read(tensor, place, *value, call_.reads.size() > earlier_reads);
  }
  return {Source::kInput, input};
}

/// Notes the read if it is partial, and its part would otherwise be compared with all the rest.
void CapturedOp::describe_read(const at::Tensor& tensor, const OpTensors::Place& place,
                               runtime::Value& value, bool is_first_read) {
  if (!session_->engine().may_compare_contents(value)) return;
  if (std::optional<runtime::Region> region = small_region_of(tensor)) {
    const bool is_read_whole =
        !is_first_read &&
        std::ranges::count(call_.partial_reads, &value, &runtime::PartialRead::value) == 0;
    if (!is_read_whole) call_.partial_reads.push_back({&value, std::move(region)});
  } else if (traits_.is_gather && place.argument == 0 && !value.readers.empty()) {
    call_.partial_reads.push_back({&value});
  } else {
    std::erase_if(call_.partial_reads, [&](const auto& part) { return part.value == &value; });
  }
}

/// Of the copies that are made of its arguments, such as an RNN's dropout state: those that its
/// recipe will keep, and those that a second attempt would start from.
std::int64_t CapturedOp::copied_bytes() const {
  std::int64_t bytes = 0;
  for (std::size_t index = 0; call_.is_replayable && index < origins_.size(); ++index) {
    if (origins_[index].source == Source::kSnapshot)
      bytes += tensors_.all[index].storage().nbytes();
  }
  if (traits_.statistics.empty() || !session_->device().is_accelerator()) return bytes;
  for (const at::Tensor& statistic : tensors_.written) bytes += element_bytes(statistic);
  return bytes;
}

runtime::Pooled<RecordedOp> CapturedOp::record(const OpSite& site) {
  runtime::Pooled<RecordedOp> kernel = session_->record(site, call_.overwritten != nullptr);
  for (std::size_t index = 0; index < origins_.size(); ++index) {
    const OpTensors::Place& place = tensors_.places[index];
    kernel->add_tensor(tensors_.all[index], place.argument, place.element, origins_[index].source,
                       origins_[index].input);
  }
  return kernel;
}

void CapturedOp::run_kernel() {
  const bool is_foreign = invocation_.keys.has(c10::DispatchKey::Python) || !traits_.is_aten;
  const runtime::ScopeExit restore(
      [outer = std::exchange(foreign_op, is_foreign ? this : nullptr)] { foreign_op = outer; });
  if (!sliceable_ || !run_in_slices(sliceable_, invocation_, session_->device())) invocation_.run();
}

void CapturedOp::fail_if_foreign(const runtime::OverBudget& cause) {
  if (foreign_op != nullptr) foreign_op->session_->fail(cause, foreign_op->describe());
}

void CapturedOp::launch(std::optional<RandomState>& random_state, bool is_measured) {
  ManagedDevice& device = session_->device();
  const auto attempt = [&] {
    if (is_measured) device.start_op(session_->engine().op_count() - 1);
    run_kernel();
  };
  // The CPU allocator tries again by itself.
  if (!device.is_accelerator()) return attempt();
  // An op that may have written, or that is not torch's own, cannot be run twice. So the memory
  // that it adds is found first, and left in the allocator's cache.
  if (!can_run_again(traits_, tensors_)) {
    if (likely_bytes_ > 0 && session_->engine().has_room(likely_bytes_)) {
      device.try_to_cache(likely_bytes_);
    }
    return attempt();
  }
  // Batch norm may have updated its statistics by the time that it runs out.
  c10::SmallVector<at::Tensor, 2> statistics;
  if (!traits_.statistics.empty()) {
    const BareDispatch bare;
    for (const at::Tensor& statistic : tensors_.written) {
      statistics.push_back(device.with_retries([&] { return statistic.clone(); }));
    }
  }
  bool is_retry = false;
  RetriedSaves saves;
  device.run_with_retries(traits_, likely_bytes_, [&] {
    saves.begin_attempt();
    if (std::exchange(is_retry, true)) {
      if (random_state) random_state->rewind();
      const BareDispatch bare;
      for (std::size_t at = 0; at < statistics.size(); ++at) {
        tensors_.written[at].copy_(statistics[at]);
      }
    }
    attempt();
  });
}

/// Returns the size of the new values.
std::int64_t CapturedOp::adopt_results(const DeferredSaves& saves, RecordedOp* kernel,
                                       runtime::OpResult& result) {
  runtime::Engine& engine = session_->engine();
  std::int64_t output_bytes = 0;
  std::int32_t position = -1;
  const auto adopt = [&](const at::Tensor& tensor) {
    runtime::Value& value = session_->adopt(tensor, false);
    result.outputs.push_back(&value);
    if (position >= traits_.first_unwritten_result) {
      value.comparison = runtime::Value::Comparison::kNone;
    } else if (kernel != nullptr && !covers_its_storage(tensor)) {
      result.unverifiable.push_back(&value);
    }
    if (!is_on_home_stream_) session_->device().take_in(tensor.storage());
    if (traits_.is_aten) session_->allow_move(value, tensor.requires_grad());
    output_bytes += value.bytes;
    return value.bytes;
  };
  for (const c10::IValue& returned : invocation_.results) {
    for_each_tensor(returned, [&](const at::Tensor& tensor, int) {
      ++position;
      if (!session_->holdings().manages(tensor) || engine.find(identity_of(tensor)) != nullptr)
        return;
      // Only an op that is not replayed can return memory that was there before.
      if (kernel == nullptr) engine.note_late_bytes(session_->device().charge(tensor.storage()));
      const std::int64_t bytes = adopt(tensor);
      if (kernel != nullptr) kernel->add_output(position, bytes);
    });
  }
  if (call_.overwritten == nullptr || !traits_.is_aten || !tensors_.places.front().is_written ||
      tensors_.places.front().element >= 0) {
    return output_bytes;
  }
  if (const at::Tensor* clone = saves.find_clone_of(tensors_.all.front())) {
    const std::int64_t bytes = adopt(*clone);
    if (kernel != nullptr) kernel->add_clone_output(bytes);
  }
  return output_bytes;
}

void CapturedOp::note_provenance(const runtime::OpResult& result) {
  const runtime::Provenance provenance{
      traits_.name.c_str(), obstacle_, session_->engine().tick(), session_->last_weight(),
      !has_gradients_ && obstacle_ != nullptr && (is_among_kernels_ || !call_.is_backward)};
  // A custom op's schema may not own up to what it writes, and its pointers pass unnoticed.
  if (is_among_kernels_ && !traits_.is_aten) {
    for (runtime::Value* read : call_.reads) {
      if (!read->is_weight && read->is_on_device()) HeldTensors::note_exposure(*read);
    }
  }
  if (is_among_kernels_ && !kNoticesPointers && obstacle_ == nullptr)
    session_->engine().compare_all_bytes();
  if (traits_.is_heavy && (has_gradients_ || is_among_kernels_)) session_->confirm_training();
  for (const runtime::Values* values : {&result.outputs, &std::as_const(call_).writes}) {
    for (runtime::Value* value : *values) {
      value->provenance = provenance;
      const bool is_new = values == &result.outputs;
      if (is_among_kernels_ && (is_new || obstacle_ == nullptr) && !value->is_weight) {
        session_->held_tensors().watch_for_kernels(*value);
      }
    }
  }
}

runtime::OpDetail CapturedOp::detail(std::int64_t output_bytes) const {
  for (const at::Tensor& target : tensors_.written) output_bytes += element_bytes(target);
  runtime::OpDetail detail{work_of(traits_, tensors_.all, invocation_.results, output_bytes)};
  if (sliceable_)
    detail.work.rows =
        static_cast<std::int32_t>(std::min<std::int64_t>(sliceable_->rows, INT32_MAX));
  if (stated_ != nullptr) detail.work = stated_->work;
  // Picking rows leaves the table where it is.
  for (std::size_t at = traits_.is_gather ? 1 : 0; at < call_.reads.size(); ++at) {
    if (call_.reads[at]->is_weight) detail.weight_bytes += call_.reads[at]->graph_bytes();
  }
  // Its owner is the module that a trace says it is in, or else the first weight that it reads.
  const StandIn* stand_in = StandIn::current();
  const auto weight = std::ranges::find_if(call_.reads, &runtime::Value::is_weight);
  if (stand_in != nullptr && !call_.is_backward) {
    detail.owner = stand_in->module();
  } else if (weight != call_.reads.end()) {
    detail.owner = reinterpret_cast<std::uintptr_t>((*weight)->identity);
  }
  return detail;
}

/// Another stream, or another process, may be using these when the step's own stream is done.
void CapturedOp::keep_what_others_may_use(const runtime::Values& outputs) {
  for (const runtime::Values* values :
       {&std::as_const(call_).reads, &std::as_const(call_).writes, &outputs}) {
    for (runtime::Value* value : *values) {
      if (value->is_with_program) session_->engine().restrict(*value, planner::Placement::kDevice);
    }
  }
}

std::string CapturedOp::describe() const {
  constexpr std::size_t kMostShapes = 6;
  std::string text = stated_ != nullptr ? stated_->activity : traits_.name;
  const std::size_t shape_count =
      stated_ != nullptr ? 0 : std::min(tensors_.all.size(), kMostShapes);
  for (std::size_t index = 0; index < shape_count; ++index) {
    const at::Tensor& tensor = tensors_.all[index];
    text += index == 0 ? " on " : ", ";
    text += tensor.is_nested() ? "a nested tensor" : c10::str(tensor.sym_sizes());
  }
  return text + (is_in_backward() ? " in backward" : "");
}

}  // namespace ebbtide::torch_ext

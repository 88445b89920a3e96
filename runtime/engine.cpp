#include "runtime/engine.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "runtime/support/hash.h"

namespace ebbtide::runtime {
namespace {

constexpr std::int64_t kAnyBytes = std::numeric_limits<std::int64_t>::max();
// Values of at least this share of the budget are looked at before every op. Of the others, which
// may be thousands, the newest few and a few in turn are.
constexpr std::int64_t kLargeValuesPerBudget = 2048;
constexpr std::size_t kSmallLooks = 12;
constexpr std::int64_t kBackupsPerBudget = 16;
constexpr std::int64_t kCoastingAllowancesPerBudget = 8;
constexpr std::uint64_t kInputHash = 1;
constexpr std::uint64_t kUnpackHash = 2;

}  // namespace

Engine::Engine(Device& device, std::unique_ptr<TransferBackend> transfer, EngineOptions options)
    : device_(device),
      options_(std::move(options)),
      residency_(device, std::move(transfer), options_.limits.host_bytes,
                 options_.limits.device_bytes / kLargeValuesPerBudget, options_.warn),
      recorder_(residency_),
      guard_(device, residency_, recorder_, options_.limits.device_bytes / kBackupsPerBudget),
      policy_(device, residency_, guard_, std::bind_front(&Engine::reserve, this)),
      keeper_(
          device, policy_, options_.limits.device_bytes,
          [this] {
            coasting_.give_up();
            look(true);
          },
          options_.shed_elsewhere),
      follower_(residency_, policy_, recorder_),
      navigator_(follower_, PlanSource(device, residency_, options_.limits, options_.saved_plan,
                                       options_.warn, options_.note_plan)),
      // What can be offloaded is never in the way.
      coasting_(std::max(options_.limits.device_bytes / kCoastingAllowancesPerBudget,
                         residency_.transfer() == nullptr ? 0 : options_.limits.host_bytes / 2)) {}

void Engine::begin_step(std::int64_t unknown_bytes, std::int64_t forgotten_bytes) {
  residency_.stats() = {};
  if (TransferBackend* transfer = residency_.transfer()) transfer->reset_stall_seconds();
  guard_.begin_step();
  if (known_late_bytes_) {
    // Allows for growth from step to step.
    const std::int64_t late_bytes = *known_late_bytes_ + forgotten_bytes;
    unknown_bytes = std::clamp(unknown_bytes, late_bytes, 2 * late_bytes);
  }
  keeper_.begin_step(++tick_, unknown_bytes);
  recorder_.begin(device_.used_bytes());
  navigator_.begin_step(device_.used_bytes() + forgotten_bytes);
  meter_.begin_step(navigator_.planning_seconds());
  late_bytes_ = 0;
  is_learning_ = has_unverified_reads_ = has_evicted_ = false;
}

void Engine::announce_inputs(std::span<const std::int64_t> sizes_bytes) {
  // What earlier steps have left may rest on recipes, which must be told of every write.
  if (residency_.values().empty()) {
    coasting_.start_if_safe(std::reduce(sizes_bytes.begin(), sizes_bytes.end()),
                            navigator_.opening_bytes());
  }
  if (coasting_.is_on()) return;
  for (const std::int64_t bytes : sizes_bytes) {
    follow_plan(kInputHash);
    recorder_.add_input_size(kInputHash, bytes, background_bytes());
    navigator_.note_outputs(op_count() - 1, recorder_.last_signature());
  }
}

void Engine::end_step(bool is_complete, const ReadTimes& read_times) {
  residency_.stats() = stats();
  std::int64_t weight_bytes = 0;
  for (const auto& value : residency_.values()) {
    if (value->is_weight) weight_bytes += value->bytes;
    value->counts_as_kept = false;
  }
  const Stats& counts = residency_.stats();
  const bool has_evicted = has_evicted_ || counts.recomputed_ops > 0 || counts.offloaded_bytes > 0;
  navigator_.end_step(recorder_.finish(weight_bytes),
                      {is_complete && !coasting_.has_begun(), has_evicted, counts.peak_bytes},
                      read_times);
  if (is_complete && !coasting_.has_begun()) meter_.end_step(counts);
  if (has_evicted) coasting_.give_up();
  coasting_.end_step(is_complete, counts);
  if (is_complete) known_late_bytes_ = std::max(known_late_bytes_.value_or(0), late_bytes_);
  keeper_.set_unknown_bytes(0);
  keeper_.set_first_tick(++tick_);
  residency_.collect_garbage();
}

Stats Engine::stats() {
  Stats stats = residency_.stats();
  stats.peak_bytes = std::max(stats.peak_bytes, keeper_.peak_bytes());
  if (const planner::Plan* plan = navigator_.plan()) {
    const std::int64_t budget_bytes = options_.limits.device_bytes;
    const Headroom headroom = device_.headroom();
    const std::int64_t rounding_bytes =
        headroom.aim_bytes(budget_bytes, 0) - headroom.aim_bytes(budget_bytes, 1);
    stats.predicted_peak_bytes = navigator_.predicted_peak_bytes() + rounding_bytes;
    stats.predicted_extra_seconds = plan->extra_seconds;
    stats.least_extra_seconds = plan->least_extra_seconds;
  }
  if (coasting_.is_on()) stats.predicted_peak_bytes = coasting_.predicted_peak_bytes();
  stats.plans_made = navigator_.plans_made();
  return stats;
}

std::int64_t Engine::background_bytes() {
  return device_.used_bytes() - residency_.graph_bytes();
}

/// Finds the values that the program has let go of. Nothing announces that.
void Engine::look(bool at_all) {
  Values released;
  const auto look_at = [&](Value* value) {
    if (!value->buffer->is_shared()) released.push_back(value);
  };
  std::ranges::for_each(residency_.watched_large(), look_at);
  const std::vector<Value*>& small = residency_.watched_small();
  if (at_all || small.size() <= 2 * kSmallLooks) {
    std::ranges::for_each(small, look_at);
  } else {
    const std::size_t older = small.size() - kSmallLooks;
    std::for_each(small.begin() + static_cast<std::ptrdiff_t>(older), small.end(), look_at);
    for (std::size_t count = 0; count < kSmallLooks; ++count) {
      if (++next_small_look_ >= older) next_small_look_ = 0;
      look_at(small[next_small_look_]);
    }
  }
  for (Value* value : released) {
    if (value->is_with_program) take_back(*value);
  }
}

void Engine::take_back(Value& value) {
  Value& current = value.is_held ? guard_.verify_for_good(value) : value;
  residency_.set_with_program(current, false);
  trim(current);
  if (current.placement == planner::Placement::kHost && current.counts_as_kept &&
      !follower_.is_following() && current.pins == 0 && residency_.copy_out(current)) {
    residency_.drop(current);
  }
}

/// Lets go of a root that only recipes hold, unless that would strand more than it frees.
void Engine::trim(Value& value) {
  if (value.has_own_copy() && !value.is_with_program && value.is_read_root() &&
      !value.is_needed() && !value.is_held_by_plan) {
    residency_.abandon(value, follower_.is_following() ? kAnyBytes : value.bytes);
  }
}

void Engine::meet(Value& value) {
  if (coasting_.is_on()) return;
  const bool is_new = value.id == planner::kNone;
  recorder_.meet(value);
  if (!value.is_with_program) {
    residency_.await(value);
    residency_.set_with_program(value, true);
  }
  if (is_new) follower_.welcome(value);
}

void Engine::follow_plan(std::uint64_t hash) {
  try {
    navigator_.before_op(op_count(), hash);
  } catch (const OverBudget&) {
    // What the op really needs may still fit.
    navigator_.leave_plan();
  }
  keeper_.set_is_planned(follower_.is_following());
  if (is_learning_ || plan_cache().is_familiar() || !options_.limits.recompute) return;
  is_learning_ = true;
  look(true);
  for (const auto& value : residency_.values()) {
    if (value->is_with_program && (value->recipe != nullptr || !value->readers.empty())) {
      guard_.fingerprint(*value);
    }
  }
}

bool Engine::make_room(std::int64_t bytes) {
  const BudgetKeeper::Room room = keeper_.make_room(bytes);
  if (room.has_evicted) note_eviction();
  return room.is_enough;
}

void Engine::note_eviction() {
  has_evicted_ = true;
  navigator_.note_intervention();
}

void Engine::require_room(std::int64_t bytes) {
  if (!make_room(bytes) && !options_.may_exceed()) throw OverBudget(device_.used_bytes(), bytes);
}

void Engine::reserve(std::int64_t certain_bytes, std::int64_t likely_bytes) {
  if (options_.sees_allocations) return;
  if (!make_room(likely_bytes)) require_room(certain_bytes);
  keeper_.note_allocation(likely_bytes);
}

void Engine::before_allocation(std::int64_t bytes) {
  require_room(bytes);
  keeper_.note_allocation(bytes);
}

bool Engine::shed(std::int64_t bytes) {
  if (!keeper_.shed(bytes)) return false;
  note_eviction();
  return true;
}

void Engine::note_late_bytes(std::int64_t bytes, std::int64_t remembered_bytes) {
  if (bytes == 0) return;
  late_bytes_ += bytes - remembered_bytes;
  recorder_.note_late_bytes(bytes, remembered_bytes);
  keeper_.note_late_bytes(bytes);
}

void Engine::guard_reads(OpCall& call) {
  for (Value*& write : call.writes) {
    Value* const before = std::exchange(write, &guard_.verify(*write));
    std::ranges::replace(call.reads, before, write);
  }
  if (!call.is_replayable) return;
  for (Value*& read : call.reads) {
    if (std::ranges::count(call.writes, read) > 0) continue;
    read = &guard_.verify(*read);
    if (read->recipe != nullptr) continue;
    // Whatever happened to a root before its first reader is of no concern.
    if (read->readers.empty()) {
      read->fingerprint.reset();
      read->backup.reset();
      read->buffer->forget_writes();
    }
    const bool is_exported = read->buffer->is_exported();
    if (is_exported && !read->is_weight) guard_.protect(*read);
    if (is_exported || is_learning_) guard_.fingerprint(*read);
  }
}

Value& Engine::overwrite(Value& value) {
  const bool is_free_to_lose = follower_.is_following() || !is_in_step();
  std::unique_ptr<Buffer> old_contents;
  if (value.is_held_by_plan ||
      (value.is_read_root() &&
       !residency_.abandon(value, is_free_to_lose ? kAnyBytes : value.bytes))) {
    reserve(value.bytes, value.bytes);
    old_contents = device_.clone(*value.buffer);
  }
  return residency_.supersede(value, std::move(old_contents));
}

void Engine::before_write(Value& value) {
  if (value.recipe == nullptr && value.readers.empty()) return;
  Value& current = guard_.verify(value);
  overwrite(current);
  recorder_.note_released(current);
}

void Engine::before_export(Value& value) {
  if (value.is_read_root() && !value.backup) {
    Value& current = guard_.verify(value);
    if (current.is_read_root()) guard_.protect(current);
  }
}

void Engine::begin_op(OpCall& call) {
  look(false);
  std::uint64_t hash = call.hash;
  for (const Values* values : {&call.reads, &call.writes}) {
    for (Value* value : *values) {
      meet(*value);
      hash = mix(hash, value->id);
    }
  }
  ++tick_;
  if (!call.is_backward) policy_.set_cursor(tick_);
  follow_plan(hash);

  is_op_distrusted_ = plan_cache().is_distrusted(op_count());
  call.is_replayable = call.is_replayable && options_.limits.recompute && !is_op_distrusted_;
  guard_reads(call);
  require_room(call.certain_bytes);
  const Values old_values = call.writes;
  for (Value*& write : call.writes) {
    const bool is_read = std::ranges::count(call.reads, write) > 0;
    if (is_read) call.overwritten = write;
    write = &overwrite(*write);
    if (is_read) call.rewritten = write;
  }
  if (call.fills) call.rewritten = call.writes.front();
  if (call.likely_bytes > 0) make_room(call.likely_bytes);

  // The new values are on the device, but not yet in the graph.
  std::int64_t rewritten_bytes = 0;
  for (const Value* value : call.writes) rewritten_bytes += value->bytes;
  recorder_.begin_op(call.name, hash, background_bytes() - rewritten_bytes);
  for (std::size_t index = 0; index < old_values.size(); ++index) {
    recorder_.note_overwrite(*old_values[index]);
    recorder_.add_output(*call.writes[index]);
  }
  keeper_.begin_op();
}

void Engine::make_room_for(const OpCall& call) {
  require_room(call.certain_bytes);
  if (call.likely_bytes > 0) make_room(call.likely_bytes);
}

void Engine::add_recipe(const OpCall& call, OpResult& result, std::int64_t rise_bytes) {
  Values outputs = result.outputs;
  if (call.rewritten != nullptr) outputs.insert(outputs.begin(), call.rewritten);
  if (outputs.empty()) return;
  recorder_.note_replayable(call.reads, outputs);
  const auto can_be_had = [](const Value* v) { return v->has_own_copy() || v->recipe != nullptr; };
  if (!std::ranges::all_of(call.reads, can_be_had)) return;

  for (Value* input : call.reads) input->tick = tick_;
  std::optional<std::uint64_t> sample;
  if (result.is_checked) {
    for (Value* output : outputs) {
      sample =
          mix(sample.value_or(0), device_.sample(*output->buffer, call.overwritten != nullptr));
    }
  }
  residency_.add_recipe({.kernel = std::move(result.kernel),
                         .inputs = call.reads,
                         .outputs = outputs,
                         .overwritten = call.overwritten,
                         .seconds = result.seconds,
                         .running_bytes = rise_bytes + (call.fills ? call.rewritten->bytes : 0),
                         .tick = tick_,
                         .sample = sample});
  has_unverified_reads_ = has_unverified_reads_ || (is_learning_ && !call.is_backward);
  if (!is_learning_) return;
  for (Value* output : outputs) guard_.fingerprint(*output);
}

void Engine::end_op(const OpCall& call, OpResult result) {
  result.seconds = std::max(result.seconds - keeper_.op_eviction_seconds(), 0.0);
  const std::int64_t rise_bytes = result.rise_bytes.value_or(keeper_.op_rise_bytes());
  std::int64_t rewritten_bytes = 0;
  for (Value* value : call.writes) {
    value->buffer->forget_writes();
    rewritten_bytes += value->bytes;
    residency_.set_bytes(*value, value->buffer->bytes());
    follower_.welcome(*value);
  }
  for (Value* value : result.outputs) {
    recorder_.add_output(*value);
    follower_.welcome(*value);
  }
  if (call.is_replayable && result.kernel) add_recipe(call, result, rise_bytes);
  result.detail.is_backward = call.is_backward;
  finish_op(result.seconds, rise_bytes + rewritten_bytes, result.detail);
}

void Engine::finish_op(double seconds, std::int64_t rise_bytes, const OpDetail& detail) {
  recorder_.end_op(seconds, rise_bytes, std::exchange(is_op_distrusted_, false), detail);
  meter_.end_op(op_count() - 1, recorder_.last_level_bytes(), navigator_.planning_seconds());
  navigator_.note_outputs(op_count() - 1, recorder_.last_signature());
  navigator_.choose_plan(op_count());
  keeper_.set_is_planned(follower_.is_following());
}

void Engine::restrict(Value& value, planner::Placement placement) {
  coasting_.give_up();
  if (value.placement != planner::Placement::kDevice) value.placement = placement;
  recorder_.forbid_replay(value);
  residency_.revoke_recipe(value);
}

Save& Engine::save(Value& value) {
  ++save_count_;
  meet(value);
  value.tick = tick_;
  if (!value.save) {
    value.save = std::make_unique<Save>(Save{.value = &value});
    value.first_saved_tick = tick_;
    residency_.update_hold(value);
    if (!std::exchange(value.counts_as_kept, true)) residency_.stats().kept_bytes += value.bytes;
    coasting_.note_kept(residency_.stats().kept_bytes);
  }
  ++value.save->count;
  return *value.save;
}

void Engine::release(Save& save) {
  --save_count_;
  if (--save.count == 0) {
    Value& value = *save.value;
    value.save.reset();
    recorder_.note_unsaved(value);
    value.counts_as_kept = false;
    residency_.update_hold(value);
    trim(value);
    // No look will find it gone.
    if (coasting_.is_on()) residency_.set_with_program(value, false);
  }
  if (save_count_ == 0 && !is_in_step()) residency_.collect_garbage();
}

/// A later plan may replay from any of these, even if this step does not.
void Engine::verify_live_reads() {
  look(true);
  Values live;
  for (const auto& value : residency_.values()) {
    if (value->is_with_program && !value->readers.empty()) live.push_back(value.get());
  }
  for (Value* value : live) {
    if (value->is_held) guard_.verify(*value);
  }
}

Value& Engine::unpack(Save& save, std::int64_t saved_tick) {
  if (coasting_.is_on()) return *save.value;
  look(false);
  if (std::exchange(has_unverified_reads_, false)) verify_live_reads();
  policy_.set_cursor(saved_tick);
  // The loss has been computed, so the step has shown what it reads.
  if (!known_late_bytes_) keeper_.set_unknown_bytes(0);
  const std::uint64_t hash = mix(kUnpackHash, save.value->id);
  if (is_in_step()) follow_plan(hash);

  Value& value = *save.value;
  const Pin pin(residency_, value);
  if (!value.is_on_device()) navigator_.note_intervention();
  policy_.materialize(value);
  meet(value);
  // If it has stayed so far it was kept, whatever becomes of it once backward has read it.
  value.counts_as_kept = false;
  // Backward may write it too, and it may be asked for again.
  if (is_learning_ && value.recipe != nullptr) guard_.fingerprint(value);
  if (is_in_step()) {
    recorder_.begin_op(kUnpackName, hash, background_bytes());
    finish_op(0, 0, {.is_backward = true});
  }
  return value;
}

}  // namespace ebbtide::runtime

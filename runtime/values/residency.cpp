#include "runtime/values/residency.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace ebbtide::runtime {
namespace {

/// Returns a buffer for each of the recipe's outputs.
Buffers run_recipe(Recipe& recipe, BufferPtr scratch) {
  boost::container::small_vector<Buffer*, 4> inputs;
  for (Value* input : recipe.inputs) {
    inputs.push_back(input == recipe.overwritten ? scratch.get() : input->buffer.get());
  }
  Buffers made = recipe.kernel->replay({inputs.data(), inputs.size()});
  if (scratch) made.front() = std::move(scratch);
  return made;
}

}  // namespace

Residency::Residency(Device& device, Verifier& verifier, std::unique_ptr<TransferBackend> transfer,
                     std::int64_t host_budget_bytes, std::int64_t large_bytes, Warn warn)
    : device_(device),
      verifier_(verifier),
      warn_(std::move(warn)),
      transfer_(std::move(transfer)),
      large_bytes_(large_bytes) {
  if (transfer_) host_pool_.emplace(*transfer_, host_budget_bytes, warn_);
}

Residency::~Residency() {
  for (const auto& value : values_) value->copy.reset();
}

Value& Residency::adopt(BufferPtr buffer, bool is_weight) {
  Value& value = *values_.emplace_back(value_pool_.make());
  value.bytes = buffer->bytes();
  value.is_weight = is_weight;
  value.is_with_program = true;
  place(value, std::move(buffer), false);
  return value;
}

Recipe& Residency::add_recipe(const Values& inputs, Value* rewritten, const Values& outputs) {
  Recipe& added = *recipes_.emplace_back(recipe_pool_.make());
  if (rewritten != nullptr) added.outputs.push_back(rewritten);
  for (Value* output : outputs) added.outputs.push_back(output);
  for (Value* output : added.outputs) output->recipe = &added;
  for (Value* input : inputs) {
    added.inputs.push_back(input);
    input->readers.push_back(&added);
    if (!input->is_held && (input->recipe == nullptr || input->fingerprint)) update_hold(*input);
  }
  return added;
}

Save& Residency::add_save(Value& value) {
  if (!value.save) {
    value.save = save_pool_.make();
    value.save->value = &value;
    update_hold(value);
    if (!std::exchange(value.counts_as_kept, true)) stats_.kept_bytes += value.graph_bytes();
  }
  ++value.save->count;
  return *value.save;
}

bool Residency::remove_save(Value& value) {
  if (--value.save->count > 0) return false;
  value.save.reset();
  value.counts_as_kept = false;
  update_hold(value);
  return true;
}

Value& Residency::supersede(Value& value, BufferPtr old_contents) {
  await(value);
  Value& next = *values_.emplace_back(value_pool_.make());
  next.bytes = value.bytes;
  next.shape = value.shape;
  next.provenance = value.provenance;
  next.tick = value.tick;
  next.first_saved_tick = value.first_saved_tick;
  next.placement = value.placement;
  next.is_foreign = value.is_foreign;
  next.is_refuted = value.is_refuted;
  next.is_movable = std::exchange(value.is_movable, false);
  next.used_tick = value.used_tick;
  next.has_gradient = value.has_gradient;
  next.is_weight = std::exchange(value.is_weight, false);
  next.counts_as_kept = std::exchange(value.counts_as_kept, false);
  next.is_with_program = std::exchange(value.is_with_program, false);
  next.save = std::move(value.save);
  if (next.save) next.save->value = &next;
  const bool is_held = value.is_held;
  next.is_paged = value.is_paged;
  place(next, take_buffer(value), is_held);
  value.is_paged = false;
  update_hold(next);
  if (old_contents) {
    place(value, std::move(old_contents), true);
    update_hold(value);
  }
  return next;
}

void Residency::place(Value& value, BufferPtr buffer, bool is_held) {
  value.identity = buffer->identity();
  by_identity_.insert(value);
  value.buffer = std::move(buffer);
  value.is_held = is_held;
  if (value.id != planner::kNone) graph_bytes_ += value.graph_bytes();
  update_lists(value);
}

BufferPtr Residency::take_buffer(Value& value) {
  by_identity_.erase(value);
  if (value.id != planner::kNone) graph_bytes_ -= value.graph_bytes();
  value.is_held = value.is_cached = false;
  value.backup.reset();
  BufferPtr buffer = std::move(value.buffer);
  update_lists(value);
  return buffer;
}

void Residency::update_lists(Value& value) {
  (value.bytes >= large_bytes_ ? large_ : small_)
      .set(value, value.is_on_device() && value.is_with_program && !value.is_weight);
  evictable_.set(value, value.is_held && !value.is_with_program);
}

void Residency::set_with_program(Value& value, bool is_with_program) {
  if (std::exchange(value.is_with_program, is_with_program) && !is_with_program) {
    value.is_movable = false;
    note_release(value);
  }
  if (is_with_program) value.checksum.reset();
  update_hold(value);
}

void Residency::note_release(const Value& value) {
  if (value.id != planner::kNone) released_ids_.push_back(value.id);
}

void Residency::set_id(Value& value, planner::ValueId id) {
  if (value.is_on_device() && value.id != planner::kNone) graph_bytes_ -= value.graph_bytes();
  value.id = id;
  if (value.is_on_device() && value.id != planner::kNone) graph_bytes_ += value.graph_bytes();
}

void Residency::set_paged(Value& value) {
  if (value.is_on_device() && value.id != planner::kNone) graph_bytes_ -= value.graph_bytes();
  value.is_paged = true;
  value.is_movable = false;
}

void Residency::set_bytes(Value& value, std::int64_t bytes) {
  if (bytes == value.bytes) return;
  const bool is_held = value.is_held;
  BufferPtr buffer = take_buffer(value);
  value.bytes = bytes;
  place(value, std::move(buffer), is_held);
}

void Residency::update_hold(Value& value) {
  // A later plan may keep it for its readers, so it is verified once more when the program lets go.
  const bool awaits_verification =
      value.is_with_program && value.fingerprint && !value.readers.empty();
  const bool is_wanted = value.is_needed() || value.is_held_by_plan || value.is_cached ||
                         value.is_read_root() || awaits_verification;
  if (!is_wanted && value.is_on_host()) {
    value.copy.reset();
    value.is_arriving = false;
    release_host(value);
  }
  if (!value.is_on_device()) return;
  if (is_wanted && !value.is_held) {
    value.is_held = value.buffer->hold();
    if (!value.is_held && std::exchange(value.is_with_program, false)) note_release(value);
  } else if (!is_wanted && value.is_held) {
    value.is_held = false;
    value.buffer->let_go();
  }
  if (!value.is_held && !value.is_with_program) take_buffer(value);
  update_lists(value);
}

bool Residency::may_offload(const Value& value) const {
  return host_pool_ && !has_copy_failed_ && value.placement != planner::Placement::kDevice &&
         value.graph_bytes() > 0 && !value.buffer->is_exported();
}

bool Residency::can_offload(const Value& value) const {
  return host_pool_ && value.bytes <= host_pool_->available_bytes() && may_offload(value);
}

bool Residency::copy_out(Value& value) {
  if (value.is_on_host()) return true;
  if (!host_pool_ || !can_offload(value)) return false;
  // The program may still hold it when the step ends, and then gets this very block.
  std::optional<HostBlock> block =
      value.vacated ? host_pool_->allocate_contiguous(value.bytes) : std::nullopt;
  if (!block) block = host_pool_->allocate(value.bytes);
  if (!block) return false;
  value.host = std::move(*block);
  try {
    value.copy = transfer_->copy_out(value.buffer->data(), value.host);
  } catch (const std::runtime_error& error) {
    give_up_copy_out(value, error);
    return false;
  }
  stats_.offloaded_bytes += value.bytes;
  return true;
}

void Residency::fetch(Value& value) {
  BufferPtr buffer = device_.allocate(value.bytes);
  value.copy = transfer_->copy_in(buffer->data(), value.host);
  value.is_arriving = true;
  place(value, std::move(buffer), true);
}

void Residency::finish_copy(Value& value) {
  if (!value.copy) return;
  const bool was_arriving = std::exchange(value.is_arriving, false);
  try {
    std::exchange(value.copy, nullptr)->await();
  } catch (const std::runtime_error& error) {
    // Either way the source is whole.
    if (was_arriving) {
      take_buffer(value);
      throw;
    }
    give_up_copy_out(value, error);
  }
}

void Residency::give_up_copy_out(Value& value, const std::exception& error) {
  release_host(value);
  has_copy_failed_ = true;
  warn_(std::string("a copy to the host failed, so this step offloads no more: ") + error.what());
}

void Residency::await(Value& value) {
  finish_copy(value);
  if (value.is_on_device()) release_host(value);
}

void Residency::release_host(Value& value) {
  value.may_leave_host = false;
  if (host_pool_ && value.is_on_host()) host_pool_->release(std::exchange(value.host, {}));
}

BufferPtr Residency::drop_into_buffer(Value& value) {
  finish_copy(value);
  if (value.recipe == nullptr && !value.is_on_host()) return nullptr;
  // A replay for the sake of another output would take the place of the copy on the host.
  const bool may_be_replayed =
      value.recipe != nullptr &&
      (!value.is_on_host() || value.may_leave_host || value.recipe->outputs.size() > 1);
  // A checksum of the whole may be from when its op ran, and the program has had it since.
  if (value.is_saved() && may_be_replayed &&
      (!value.checksum || value.comparison == Value::Comparison::kWhole)) {
    verifier_.note_contents(value);
  }
  if (std::exchange(value.counts_as_kept, false)) stats_.kept_bytes -= value.bytes;
  return take_buffer(value);
}

void Residency::vacate(Value& value, BufferPtr moved) {
  // Its span stays open: as far as the step's graph goes, the program still has it.
  value.is_with_program = false;
  value.vacated = take_buffer(value);
  value.vacated->let_go();
  place(value, std::move(moved), true);
  const bool was_kept = std::exchange(value.counts_as_kept, true);
  add_save(value);
  value.counts_as_kept = was_kept;
  vacated_.push_back(&value);
  stats_.moved_held_bytes += value.bytes;
}

void Residency::give_back(Value& value) {
  await(value);
  if (!value.vacated->hold()) return forget_vacated(value);
  std::erase(vacated_, &value);
  rehouse(value, std::move(value.vacated));
  remove_save(value);
}

void Residency::forget_vacated(Value& value) {
  std::erase(vacated_, &value);
  value.vacated.reset();
  value.is_movable = false;
  note_release(value);
  remove_save(value);
}

void Residency::rehouse(Value& value, BufferPtr home) {
  home->take_bytes_of(*value.buffer);
  home->forget_writes();
  home->let_go();
  take_buffer(value);
  place(value, std::move(home), false);
  set_with_program(value, true);
}

bool Residency::is_addressable_on_host(const Value& value) const {
  return HostPool::is_contiguous(value.host) && transfer_->can_address(value.host.front());
}

void Residency::replay(Recipe& recipe, BufferPtr scratch) {
  Buffers made = run_recipe(recipe, std::move(scratch));
  ++stats_.recomputed_ops;
  Values remade;
  for (std::size_t index = 0; index < recipe.outputs.size(); ++index) {
    Value* output = recipe.outputs[index];
    if (output == nullptr || output->is_on_device()) continue;
    // Bytes that the op leaves unwritten may differ from those that were fingerprinted.
    output->fingerprint.reset();
    if (output->is_saved()) stats_.recomputed_bytes += output->bytes;
    place(*output, std::move(made[index]), true);
    remade.push_back(output);
  }
  verifier_.note_replay(recipe, {remade.data(), remade.size()});
}

bool Residency::repeats(Recipe& recipe, BufferPtr scratch) {
  const Buffers made = run_recipe(recipe, std::move(scratch));
  const auto is_same = [&](Value* output, const BufferPtr& again) {
    return output == nullptr || output->comparison == Value::Comparison::kNone ||
           device_.fingerprint(*output->buffer) == device_.fingerprint(*again);
  };
  return std::ranges::equal(recipe.outputs, made, is_same);
}

std::vector<Value*> Residency::dependents(Value& root) {
  const std::uint64_t visit = new_visit();
  std::vector<Value*> found{&root};
  for (std::size_t next = 0; next < found.size(); ++next) {
    Value& value = *found[next];
    // The program may have let go since the last poll.
    if (value.is_on_device() && !value.is_held && !value.buffer->is_shared()) {
      set_with_program(value, false);
    }
    if (next > 0 && value.has_own_copy()) continue;
    for (Recipe* reader : value.readers) {
      if (std::exchange(reader->visit, visit) == visit) continue;
      std::ranges::copy_if(reader->outputs, std::back_inserter(found),
                           [](const Value* output) { return output != nullptr; });
    }
  }
  found.erase(found.begin());
  return found;
}

bool Residency::abandon(Value& root, std::int64_t most_stranded_bytes) {
  const std::vector<Value*> losers = dependents(root);
  std::int64_t stranded_bytes = 0;
  for (const Value* value : losers) {
    if (value->is_needed() && !value->has_own_copy()) return false;
    if (value->is_saved()) stranded_bytes += value->bytes;
  }
  if (stranded_bytes > most_stranded_bytes) return false;
  for (Value* value : losers) revoke_recipe(*value);
  return true;
}

void Residency::forfeit(Value& root) {
  for (Value* value : dependents(root)) revoke_recipe(*value);
}

void Residency::revoke_recipe(Value& value) {
  Recipe* recipe = std::exchange(value.recipe, nullptr);
  if (recipe == nullptr) return;
  value.is_cached = false;
  update_hold(value);
  std::ranges::replace(recipe->outputs, &value, nullptr);
  if (std::ranges::any_of(recipe->outputs, [](const Value* output) { return output != nullptr; })) {
    return;
  }
  recipe->kernel.reset();
  recipe->partial_reads.clear();
  for (Value* input : std::exchange(recipe->inputs, {})) {
    // Readers mostly go newest first, and a weight in a loop has thousands.
    auto& readers = input->readers;
    readers.erase(std::find(readers.rbegin(), readers.rend(), recipe).base() - 1);
    update_hold(*input);
  }
}

void Residency::clear() {
  for (const auto& value : values_) {
    value->copy.reset();
    release_host(*value);
    if (value->is_on_device()) take_buffer(*value);
  }
  values_.clear();
  recipes_.clear();
  has_copy_failed_ = false;
}

void Residency::collect_garbage() {
  const std::uint64_t visit = new_visit();
  std::vector<Value*> pending;
  for (const auto& value : values_) {
    value->is_held_by_plan = value->is_cached = value->counts_as_kept = false;
    if (value->is_saved()) pending.push_back(value.get());
  }
  while (!pending.empty()) {
    Value* value = pending.back();
    pending.pop_back();
    value->visit = visit;
    if (value->recipe != nullptr && std::exchange(value->recipe->visit, visit) != visit) {
      pending.insert(pending.end(), value->recipe->inputs.begin(), value->recipe->inputs.end());
    }
  }
  const auto is_garbage = [&](const auto& item) { return item->visit != visit; };
  for (const auto& value : values_) {
    auto& readers = value->readers;
    readers.erase(std::remove_if(readers.begin(), readers.end(), is_garbage), readers.end());
    if (is_garbage(value)) {
      if (value->recipe != nullptr)
        std::ranges::replace(value->recipe->outputs, value.get(), nullptr);
      value->is_with_program = false;
    }
    update_hold(*value);
  }
  std::erase_if(values_, is_garbage);
  std::erase_if(recipes_, is_garbage);
  for (const auto& recipe : recipes_) recipe->origin.op = planner::kNone;
  has_copy_failed_ = false;
}

}  // namespace ebbtide::runtime

#include "runtime/execute/rematerializer.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/support/scope_exit.h"

namespace ebbtide::runtime {
namespace {

[[noreturn]] void throw_lost() {
  throw std::runtime_error(
      "ebbtide: backward needs a tensor that was dropped to be recomputed, but what it was made "
      "from has since been changed: through a raw pointer, by another thread, or with no room "
      "left to keep the old contents. Make the change after backward, mark the module that reads "
      "it as \"never_recompute\", or pass recompute=False.");
}

}  // namespace

void Rematerializer::fetch(Value& value) {
  keeper_.reserve(value.bytes, value.bytes);
  residency_.fetch(value);
}

/// They come in the order in which they first ran, so that a chain needs no more memory than
/// forward did.
std::vector<Recipe*> Rematerializer::missing_recipes(Value& value) {
  const std::uint64_t visit = residency_.new_visit();
  std::vector<Recipe*> recipes;
  const auto add = [&](const Value& wanted) {
    if (wanted.has_own_copy()) return;
    if (wanted.recipe == nullptr) throw_lost();
    if (std::exchange(wanted.recipe->visit, visit) != visit) recipes.push_back(wanted.recipe);
  };
  add(value);
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows as it is read.
  for (std::size_t next = 0; next < recipes.size(); ++next) {
    for (const Value* input : recipes[next]->inputs) add(*input);
  }
  std::ranges::sort(recipes, {}, &Recipe::tick);
  return recipes;
}

/// Keeps those of a replay's inputs that were remade only for it, and that earlier ops have read
/// too. Backward comes to these later, and would remake the input for each of them.
void Rematerializer::cache_shared_inputs(const Recipe& recipe, const std::vector<Recipe*>& chain) {
  const auto may_need_it = [&](const Recipe* reader) {
    return reader->tick < recipe.tick && reader->has_missing_output() &&
           !std::ranges::binary_search(chain, reader->tick, {}, &Recipe::tick);
  };
  for (Value* input : recipe.inputs) {
    if (input->is_on_device() && input->recipe != nullptr && !input->is_saved() &&
        !input->is_with_program && !input->is_cached) {
      input->is_cached = std::ranges::any_of(input->readers, may_need_it);
    }
  }
}

void Rematerializer::materialize(Value& value) {
  if (!value.has_own_copy()) {
    const std::vector<Recipe*> chain = missing_recipes(value);
    // A recipe that is revoked on the way forgets its inputs, so they are listed apart.
    std::vector<Values> wanted;
    for (const Recipe* recipe : chain) {
      for (Value* input : wanted.emplace_back(recipe->inputs)) {
        ++input->wants;
        residency_.update_hold(*input);
      }
    }
    const auto stop_wanting = [&](Values& inputs) {
      for (Value* input : std::exchange(inputs, {})) {
        --input->wants;
        residency_.update_hold(*input);
      }
    };
    evictor_.count_chain(1);
    const ScopeExit done([&] {
      std::ranges::for_each(wanted, stop_wanting);
      evictor_.count_chain(-1);
    });
    for (std::size_t index = 0; index < chain.size(); ++index) {
      Recipe& recipe = *chain[index];
      const auto is_missing = [](const Value* v) {
        return v != nullptr && v->is_needed() && !v->has_own_copy();
      };
      if (std::ranges::any_of(recipe.outputs, is_missing)) {
        const Value* input = recipe.overwritten;
        replay(recipe, input != nullptr && input->wants == 1 && !input->is_held_by_plan &&
                           !input->is_cached);
      }
      if (!keeper_.is_planned()) cache_shared_inputs(recipe, chain);
      stop_wanting(wanted[index]);
    }
    if (!value.has_own_copy()) throw_lost();
  }
  if (!value.is_on_device()) fetch(value);
  residency_.await(value);
}

void Rematerializer::pin_inputs(Recipe& recipe, Pins& pins) {
  for (Value* input : Values(recipe.inputs)) {
    pins.emplace_back(residency_, *input);
    if (input->is_on_device()) guard_.verify_input(recipe, *input);
    materialize(*input);
  }
  if (!recipe.kernel) throw_lost();
}

BufferPtr Rematerializer::copy_of(Value& value) {
  keeper_.reserve(value.bytes, value.bytes);
  return device_.clone(*value.buffer);
}

bool Rematerializer::passes_trial(Recipe& recipe) {
  evictor_.count_replay(1);
  const ScopeExit done([&] { evictor_.count_replay(-1); });
  Pins pins;
  pin_inputs(recipe, pins);
  BufferPtr scratch = recipe.overwritten == nullptr ? nullptr : copy_of(*recipe.overwritten);
  // Where allocations are announced, this keeps a refusal out of the kernel.
  keeper_.make_room(recipe.running_bytes, recipe.running_bytes);
  keeper_.reserve(recipe.running_bytes, recipe.running_bytes);
  return residency_.repeats(recipe, std::move(scratch));
}

void Rematerializer::replay(Recipe& recipe, bool may_consume_input) {
  evictor_.count_replay(1);
  const ScopeExit done([&] { evictor_.count_replay(-1); });
  Pins pins;
  // While they are missing and pinned, nothing that they rest on is abandoned.
  for (Value* output : recipe.outputs) {
    if (output != nullptr && !output->is_on_device()) pins.emplace_back(residency_, *output);
  }
  pin_inputs(recipe, pins);

  BufferPtr scratch;
  Value* input = recipe.overwritten;
  if (input != nullptr) {
    // A root may go only if nothing will ever be made from it again.
    if (may_consume_input && input->pins == 1 && !input->is_with_program &&
        input->recipe != nullptr) {
      input->is_held_by_plan = false;
      scratch = residency_.take_buffer(*input);
    } else {
      scratch = copy_of(*input);
    }
  }
  std::int64_t output_bytes = scratch ? -scratch->bytes() : 0;
  for (const Value* output : recipe.outputs) output_bytes += output == nullptr ? 0 : output->bytes;
  if (const std::int64_t start_up_bytes = recipe.kernel->start_up_bytes();
      start_up_bytes > 0 && output_bytes + start_up_bytes > recipe.running_bytes) {
    keeper_.try_to_make_room(output_bytes + start_up_bytes);
  }
  keeper_.reserve(std::clamp<std::int64_t>(output_bytes, 0, recipe.running_bytes),
                  recipe.running_bytes);
  residency_.replay(recipe, std::move(scratch));
}

}  // namespace ebbtide::runtime

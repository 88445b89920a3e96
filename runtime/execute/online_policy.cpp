#include "runtime/execute/online_policy.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>

#include "runtime/support/scope_exit.h"

namespace ebbtide::runtime {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// With more candidates than this, an evenly spread sample is scored.
constexpr std::size_t kMostCandidates = 192;
constexpr std::size_t kMostRecipesCounted = 256;
// Dropping what a queued replay needs starts another chain inside it; the cost is exponential.
constexpr int kMostNestedChains = 2;
constexpr double kSecondsPerAction = 5e-6;

[[noreturn]] void throw_lost() {
  throw std::runtime_error(
      "ebbtide: backward needs a tensor that was dropped to be recomputed, but what it was made "
      "from has since been changed: through a raw pointer, by another thread, or with no room "
      "left to keep the old contents. Make the change after backward, mark the module that reads "
      "it as \"never_recompute\", or pass recompute=False.");
}

}  // namespace

double OnlinePolicy::copy_seconds(const Value& value) const {
  return kSecondsPerAction +
         static_cast<double>(value.bytes) / residency_.transfer()->bytes_per_second();
}

double OnlinePolicy::recompute_seconds(Value& value, double enough_seconds) {
  const std::uint64_t visit = residency_.new_visit();
  const auto add = [&](Recipe* recipe) {
    if (recipe != nullptr && std::exchange(recipe->visit, visit) != visit)
      pending_.push_back(recipe);
  };
  const auto add_missing_readers = [&](const Value& source) {
    for (Recipe* reader : source.readers) {
      // Backward has passed the readers beyond the cursor.
      const auto is_missing = [](const Value* v) { return v != nullptr && !v->has_own_copy(); };
      if (reader->tick <= cursor_tick_ && std::ranges::any_of(reader->outputs, is_missing)) {
        add(reader);
      }
    }
  };
  double seconds = 0;
  std::size_t next = 0;
  const auto has_next = [&] {
    return next < std::min(pending_.size(), kMostRecipesCounted) && seconds < enough_seconds;
  };

  pending_.clear();
  for (add(value.recipe); has_next(); ++next) {
    seconds += pending_[next]->seconds + kSecondsPerAction;
    for (const Value* input : pending_[next]->inputs) {
      if (input->is_on_device()) continue;
      if (input->is_on_host()) {
        seconds += copy_seconds(*input);
      } else {
        add(input->recipe);
      }
    }
  }
  for (add_missing_readers(value); has_next(); ++next) {
    seconds += pending_[next]->seconds + kSecondsPerAction;
    for (const Value* output : pending_[next]->outputs) {
      if (output != nullptr && !output->has_own_copy()) add_missing_readers(*output);
    }
  }
  return seconds;
}

bool OnlinePolicy::evict_cheapest(bool spare_wanted) {
  const std::vector<Value*>& candidates = residency_.evictable();
  Value* best = nullptr;
  bool best_offloads = false;
  double best_score = kNever;
  const auto consider = [&](Value& value) {
    if (value.pins > 0 || (spare_wanted && value.wants > 0) || value.buffer->is_shared()) return;
    const std::int64_t next_need = value.tick <= cursor_tick_ ? value.tick : value.first_saved_tick;
    const double gain = static_cast<double>(value.bytes) *
                        static_cast<double>(1 + std::abs(cursor_tick_ - next_need));
    double offload = kNever;
    if (value.is_on_host()) {
      offload = value.is_arriving ? copy_seconds(value) : 0;
    } else if (residency_.can_offload(value)) {
      offload = 2 * copy_seconds(value);
    }
    double recompute = kNever;
    if (value.recipe != nullptr && (value.wants == 0 || nested_chains_ <= kMostNestedChains)) {
      recompute = recompute_seconds(value, std::min(offload, best_score * gain));
    }
    if (const double score = std::min(offload, recompute) / gain; score < best_score) {
      best_score = score;
      best = &value;
      best_offloads = offload <= recompute;
    }
  };
  const std::size_t stride = 1 + candidates.size() / kMostCandidates;
  for (std::size_t round = 0; round < stride && best == nullptr; ++round) {
    for (std::size_t at = ++sample_offset_ % stride; at < candidates.size(); at += stride) {
      consider(*candidates[at]);
    }
  }
  if (best == nullptr) return false;
  // A copy that fails turns offload off, so the next choice is another one.
  if (!best_offloads || residency_.copy_out(*best)) residency_.drop(*best);
  return true;
}

bool OnlinePolicy::evict_one() {
  return evict_cheapest(true);
}

bool OnlinePolicy::evict_as_last_resort(std::int64_t forfeit_before_tick) {
  if (evict_cheapest(false)) return true;
  std::vector<Value*> roots;
  for (Value* value : residency_.evictable()) {
    if (value->is_read_root() && !value->is_needed()) roots.push_back(value);
  }
  std::ranges::stable_sort(roots, std::greater{}, &Value::bytes);
  const auto let_go = [&](Value& root) {
    root.is_held_by_plan = false;
    residency_.update_hold(root);
    return true;
  };
  for (Value* root : roots) {
    if (residency_.abandon(*root, std::numeric_limits<std::int64_t>::max())) return let_go(*root);
  }
  for (Value* root : roots) {
    if (root->tick >= forfeit_before_tick || nested_chains_ + running_replays_ > 0) continue;
    residency_.forfeit(*root);
    return let_go(*root);
  }
  for (Value* value : residency_.evictable()) {
    if (!value->is_needed() && !value->is_read_root()) return let_go(*value);
  }
  return false;
}

void OnlinePolicy::fetch(Value& value) {
  reserve_(value.bytes, value.bytes);
  residency_.fetch(value);
}

/// In the order in which they first ran, so that a chain needs no more memory than forward did.
std::vector<Recipe*> OnlinePolicy::missing_recipes(Value& value) {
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

void OnlinePolicy::materialize(Value& value) {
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
    ++nested_chains_;
    const ScopeExit done([&] {
      std::ranges::for_each(wanted, stop_wanting);
      --nested_chains_;
    });
    for (std::size_t index = 0; index < chain.size(); ++index) {
      Recipe& recipe = *chain[index];
      const auto is_missing = [](const Value* v) {
        return v != nullptr && v->is_needed() && !v->has_own_copy();
      };
      if (std::ranges::any_of(recipe.outputs, is_missing)) {
        const Value* input = recipe.overwritten;
        replay(recipe, input != nullptr && input->wants == 1 && !input->is_held_by_plan);
      }
      stop_wanting(wanted[index]);
    }
    if (!value.has_own_copy()) throw_lost();
  }
  if (!value.is_on_device()) fetch(value);
  residency_.await(value);
}

void OnlinePolicy::replay(Recipe& recipe, bool may_consume_input) {
  ++running_replays_;
  const ScopeExit done([&] { --running_replays_; });
  std::vector<Pin> pins;
  pins.reserve(recipe.inputs.size() + recipe.outputs.size());
  // While they are missing and pinned, nothing that they rest on is abandoned.
  for (Value* output : recipe.outputs) {
    if (output != nullptr && !output->is_on_device()) pins.emplace_back(residency_, *output);
  }
  for (Value* input : Values(recipe.inputs)) {
    pins.emplace_back(residency_, *input);
    if (input->is_on_device()) guard_.verify(*input);
    materialize(*input);
  }
  if (!recipe.kernel) throw_lost();

  std::unique_ptr<Buffer> scratch;
  Value* input = recipe.overwritten;
  if (input != nullptr) {
    // A root may go only if nothing will ever be made from it again.
    if (may_consume_input && input->pins == 1 && !input->is_with_program &&
        input->recipe != nullptr) {
      input->is_held_by_plan = false;
      scratch = residency_.take_buffer(*input);
    } else {
      reserve_(input->bytes, input->bytes);
      scratch = device_.clone(*input->buffer);
    }
  }
  std::int64_t output_bytes = scratch ? -scratch->bytes() : 0;
  for (const Value* output : recipe.outputs) output_bytes += output == nullptr ? 0 : output->bytes;
  reserve_(std::clamp<std::int64_t>(output_bytes, 0, recipe.running_bytes), recipe.running_bytes);
  residency_.replay(recipe, std::move(scratch));
}

}  // namespace ebbtide::runtime

#include "torch_ext/step/budget_advice.h"

#include <ebbtide/bytes.h>

#include <algorithm>

namespace ebbtide::torch_ext {
namespace {

using Kind = Holder::Kind;

template <typename Predicate>
std::int64_t bytes_where(const Shortfall& shortfall, const Predicate& counts) {
  std::int64_t bytes = 0;
  for (const Holder& holder : shortfall.holders) bytes += counts(holder) ? holder.bytes : 0;
  return bytes;
}

std::int64_t bytes_of(const Shortfall& shortfall, Kind kind) {
  return bytes_where(shortfall, [&](const Holder& holder) { return holder.kind == kind; });
}

/// With what is still to come of it, where that alone decides.
planner::StateSizes state_of(const Shortfall& shortfall) {
  if (shortfall.is_update || is_model_too_large(shortfall)) return shortfall.holdings;
  return {bytes_of(shortfall, Kind::kWeights), bytes_of(shortfall, Kind::kGradients),
          bytes_of(shortfall, Kind::kOptimizerState)};
}

void advise_on_host(const Shortfall& shortfall, std::vector<Advice>& advice) {
  const std::int64_t state_bytes = state_of(shortfall).total_bytes();
  if (shortfall.was_host_refused && shortfall.needed_host_bytes > 0) {
    advice.push_back({"more free memory on the host, of which WSL2 pins only a part", state_bytes});
    return;
  }
  const std::int64_t waiting_bytes =
      bytes_of(shortfall, Kind::kSaved) +
      (shortfall.may_split_ops ? bytes_of(shortfall, Kind::kHeld) : 0);
  const bool has_host = shortfall.limits.host_bytes > 0;
  const bool could_move_state = !shortfall.is_sharded && !shortfall.is_state_moving &&
                                (!has_host || !shortfall.offload_state);
  // The rest of the step saves more, and a host budget is a limit, of which little may be used.
  constexpr std::int64_t kHostsPerWaiting = 4;
  std::int64_t host_bytes = shortfall.limits.host_bytes + kHostsPerWaiting * waiting_bytes;
  if (shortfall.needed_host_bytes > 0) {
    advice.push_back(
        {"a host_budget of " + format_bytes(shortfall.needed_host_bytes), state_bytes});
    return;
  }
  if (!could_move_state || !shortfall.offload_state) {
    advice.push_back(
        {(has_host ? "a larger host_budget, of " : "a host_budget of ") + format_bytes(host_bytes),
         waiting_bytes});
  }
  if (!could_move_state) return;
  host_bytes +=
      planner::ample_host_bytes(shortfall.holdings, 0) +
      2 * shortfall.holdings.gradient_bytes * (shortfall.holdings.optimizer_bytes == 0 ? 1 : 0);
  advice.push_back(
      {"a host_budget of " + format_bytes(host_bytes) +
           (shortfall.offload_state ? ", for state too (offload_state=True is the default)"
                                    : " with offload_state=True"),
       state_bytes + waiting_bytes});
}

void advise_on_options(const Shortfall& shortfall, std::vector<Advice>& advice) {
  const auto bytes_with = [&](std::string_view obstacle) {
    return bytes_where(shortfall, [&](const Holder& holder) {
      return holder.obstacle == obstacle &&
             (holder.kind == Kind::kSaved ||
              (holder.kind == Kind::kHeld && shortfall.may_split_ops));
    });
  };
  if (!shortfall.limits.recompute) {
    advice.push_back({"recompute=True", bytes_with("")});
  } else {
    advice.push_back({"verify=\"all\"", bytes_with(kIsUnverified)});
  }
  advice.push_back({"taking off the marks of ebbtide.mark",
                    (shortfall.limits.recompute ? bytes_with(kIsMarked) : 0) +
                        bytes_where(shortfall, [](const Holder& holder) {
                          return holder.kind == Kind::kPlaced && holder.obstacle == kIsMarked;
                        })});
  const std::int64_t held_bytes = bytes_of(shortfall, Kind::kHeld);
  if (!shortfall.may_split_ops)
    advice.push_back(
        {"split_ops=True", held_bytes + (shortfall.is_separable ? shortfall.wanted_bytes : 0)});
  advice.push_back(
      {"letting go of what your code holds: del it, or ask for no cache and no hidden states",
       held_bytes + bytes_of(shortfall, Kind::kHeldForGood)});
}

void advise_on_model(const Shortfall& shortfall, std::vector<Advice>& advice) {
  if (shortfall.is_state_moving && shortfall.needed_host_bytes == 0) return;
  const planner::StateSizes state = state_of(shortfall);
  // A model with adapters trains a few percent of its weights.
  constexpr std::int64_t kWeightsPerAdapter = 8;
  if (shortfall.holdings.gradient_bytes * kWeightsPerAdapter > shortfall.holdings.weight_bytes) {
    advice.push_back({"training adapters (LoRA), or freezing layers",
                      state.gradient_bytes + state.optimizer_bytes});
  }
  advice.push_back({"a smaller optimizer (SGD, Adafactor, 8-bit Adam)", state.optimizer_bytes});
}

}  // namespace

bool is_model_too_large(const Shortfall& shortfall) {
  const bool is_fixed = !shortfall.may_move_state || shortfall.needed_host_bytes > 0;
  return is_fixed && shortfall.holdings.total_bytes() > shortfall.limits.device_bytes;
}

std::vector<Advice> advise(const Shortfall& shortfall, std::int64_t needed_bytes) {
  std::vector<Advice> advice;
  advise_on_host(shortfall, advice);
  advise_on_model(shortfall, advice);
  if (shortfall.is_update) {
    // Beyond one weight's, the temporaries are those of ops on lists.
    const std::int64_t temporary_bytes = shortfall.used_bytes - shortfall.holdings.total_bytes();
    if (2 * temporary_bytes > shortfall.holdings.gradient_bytes) {
      advice.push_back({"foreach=False, if the optimizer runs with foreach", temporary_bytes});
    }
  } else if (!is_model_too_large(shortfall)) {
    advise_on_options(shortfall, advice);
    const std::int64_t batch_bytes =
        bytes_where(shortfall, [](const Holder& holder) { return holder.kind >= Kind::kInUse; });
    advice.push_back(
        {"a smaller batch, of half the size, with gradient accumulation",
         (batch_bytes + (shortfall.is_for_gradient ? 0 : shortfall.wanted_bytes)) / 2});
  }
  constexpr std::int64_t kLeastGainsPerNeed = 20;
  std::erase_if(advice, [&](const Advice& each) {
    return each.freed_bytes <= needed_bytes / kLeastGainsPerNeed;
  });
  std::ranges::stable_sort(advice, std::greater{}, &Advice::freed_bytes);
  return advice;
}

}  // namespace ebbtide::torch_ext

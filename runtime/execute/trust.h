#pragma once

#include <bit>
#include <cstdint>
#include <unordered_set>

#include "runtime/support/hash.h"
#include "runtime/values/op_call.h"
#include "runtime/values/verifier.h"

namespace ebbtide::runtime {

/// What trials and mismatches have shown about which ops can be replayed. It outlasts all plans.
class Trust {
 public:
  /// No op at these sites is replayed again. Others of their kinds need a trial, since the cause
  /// may lie in the kernel.
  void note_mismatch(const Mismatch& mismatch) {
    for (const OpOrigin& suspect : mismatch.suspects) {
      refused_.insert(suspect.site);
      suspected_kinds_.insert(suspect.kind);
    }
    passed_trials_.clear();
  }

  void note_trial(const OpCall& call, const Recipe& recipe, bool has_passed) {
    has_passed ? passed_trials_.insert(trial_key(call, recipe)) : refused_.insert(call.kind);
  }

  [[nodiscard]] bool refuses(std::uint64_t kind, std::uint64_t site) const {
    return !refused_.empty() && (refused_.contains(kind) || refused_.contains(site));
  }

  [[nodiscard]] bool wants_trial(const OpCall& call, const Recipe& recipe) const {
    const bool is_in_doubt =
        call.needs_trial || (!suspected_kinds_.empty() && suspected_kinds_.contains(call.kind));
    return is_in_doubt && !passed_trials_.contains(trial_key(call, recipe));
  }

 private:
  /// Ops choose their kernels by size too, so a trial holds only within a factor of two.
  static std::uint64_t trial_key(const OpCall& call, const Recipe& recipe) {
    std::uint64_t bytes = 0;
    for (const Value* input : recipe.inputs) bytes += input->bytes;
    for (const Value* output : recipe.outputs) bytes += output == nullptr ? 0 : output->bytes;
    return mix(call.key, std::bit_width(bytes));
  }

  /// Kinds and sites.
  std::unordered_set<std::uint64_t> refused_;
  std::unordered_set<std::uint64_t> suspected_kinds_;
  std::unordered_set<std::uint64_t> passed_trials_;
};

}  // namespace ebbtide::runtime

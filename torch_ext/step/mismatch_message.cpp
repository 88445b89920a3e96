#include "torch_ext/step/mismatch_message.h"

#include <algorithm>

namespace ebbtide::torch_ext {
namespace {

constexpr std::size_t kMostNamedSuspects = 6;

/// An op that reads a weight is in that weight's module. Any other is placed after the last such.
std::string op_with_module(const runtime::OpOrigin& origin, const runtime::Recording& recording,
                           const ModuleNames& names) {
  const std::string op(origin.name);
  if (origin.op == planner::kNone) return op + " of an earlier step";
  for (planner::OpId at = origin.op; at >= 0; --at) {
    const auto found = names.find(recording.op_details[at].owner);
    if (found == names.end()) continue;
    if (!found->second.empty()) {
      return op + (at == origin.op ? " in" : " after") + " module \"" + found->second + '"';
    }
    return op + " in the model's own forward";
  }
  return op + (names.empty() ? "" : " before the first module with weights");
}

}  // namespace

std::string explain(const runtime::Mismatch& mismatch, const runtime::Recording& recording,
                    const ModuleNames& names) {
  const auto& suspects = mismatch.suspects;
  std::string text = "ebbtide: " + op_with_module(suspects.front(), recording, names) +
                     " gave other bits when it was recomputed, so this step's gradients must not "
                     "be used.";
  for (std::size_t at = 1; at < std::min(suspects.size(), kMostNamedSuspects); ++at) {
    text += at == 1 ? " Its inputs were remade by " : ", ";
    text += op_with_module(suspects[at], recording, names);
  }
  if (suspects.size() > kMostNamedSuspects) {
    text += " and " + std::to_string(suspects.size() - kMostNamedSuspects) + " more";
  }
  if (suspects.size() > 1) text += ", where the cause may lie too.";
  return text +
         "\nA tensor was changed through a raw pointer or by another thread, another thread drew "
         "from the same generator, or a kernel does not repeat.\nZero the gradients and run the "
         "step again: from now on that result is kept, not recomputed. To avoid the error "
         "altogether, mark the module \"never_recompute\" with ebbtide.mark.";
}

}  // namespace ebbtide::torch_ext

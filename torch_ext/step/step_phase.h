// The life of a step, as one state machine. docs/architecture.md has a picture of it.
#pragma once

#include <cstdint>

namespace ebbtide::torch_ext {

enum class StepPhase : std::uint8_t {
  /// Between steps.
  kClosed,
  /// A graph is being built. Further calls into the model join the step.
  kForward,
  /// A backward has run that built a graph of its own, so it is part of a larger forward.
  kHigherOrder,
  /// Backward is running, or has run.
  kBackward,
  /// A graph was dropped with no backward.
  kDropped,
  /// An exception has left the model, or the budget could not be kept.
  kFailed,
};

enum class StepEvent : std::uint8_t {
  kOpen,
  /// Backward asks for a saved tensor, with gradients off or on.
  kBackward,
  kBackwardWithGraph,
  /// The last saved tensor of a call into the model has gone, and no backward has used them.
  kDropGraph,
  kFail,
  kClose,
};

constexpr StepPhase next_phase(StepPhase phase, StepEvent event) {
  using enum StepPhase;
  if (event == StepEvent::kClose) return kClosed;
  if (phase == kClosed) return event == StepEvent::kOpen ? kForward : kClosed;
  if (phase == kFailed || event == StepEvent::kFail) return kFailed;
  switch (event) {
    case StepEvent::kBackward:
      return kBackward;
    case StepEvent::kBackwardWithGraph:
      return phase == kForward || phase == kHigherOrder ? kHigherOrder : kBackward;
    case StepEvent::kDropGraph:
      return phase == kForward || phase == kDropped ? kDropped : kBackward;
    default:
      return phase;
  }
}

/// A step that closes in such a phase is complete, and the engine learns from it.
constexpr bool has_run_backward(StepPhase phase) {
  return phase == StepPhase::kHigherOrder || phase == StepPhase::kBackward;
}

/// Whether the next call into the model ends this step and opens another.
constexpr bool ends_at_next_call(StepPhase phase) {
  return phase == StepPhase::kBackward || phase == StepPhase::kDropped ||
         phase == StepPhase::kFailed;
}

}  // namespace ebbtide::torch_ext

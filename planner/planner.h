// Picks keep, recompute or offload for every value of a step.
#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>

#include "planner/plan.h"

namespace ebbtide::planner {

enum class Effort : std::uint8_t {
  /// A few walks through the step and one greedy descent: for a plan that is waited for.
  kQuick,
  /// More walks, and several descents side by side, each refined by annealing.
  kFull,
};

/// What a plan should leave free for what a graph cannot show, such as a few more bytes in use.
constexpr std::int64_t margin_bytes(std::int64_t budget_bytes) {
  return budget_bytes / 512;
}

/// Checks the plan, and fills in its peaks and times. Returns the fault, if it has one.
std::string assess(const Problem& problem, Plan& plan, const std::stop_token& stop = {});

/// The peak when everything that backward needs is kept. The graph must be valid.
std::int64_t plain_peak_bytes(const Problem& problem);

/// The fastest plan found inside the limits, or nothing if none was found. A pure function: the
/// same problem gives the same plan, on any number of threads. Every plan has passed check_plan.
/// Throws std::invalid_argument for an invalid graph. Once a stop is requested, from any thread,
/// it returns nothing within about 50 ms, unless it was about to finish.
std::optional<Plan> make_plan(const Problem& problem, Effort effort = Effort::kFull,
                              std::stop_token stop = {});

}  // namespace ebbtide::planner

#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "planner/step.h"

namespace ebbtide::planner {

/// A model's step at any batch size, from as few traces as will do. In most models every size is
/// linear in the batch, and then two traces give them all.
class ScaledSteps {
 public:
  using Trace = std::function<Step(std::int64_t batch_size)>;
  static constexpr std::int64_t kFirstBatch = 2;
  static constexpr std::int64_t kSecondBatch = 4;

  /// Throws std::invalid_argument if the step does not grow with the batch.
  explicit ScaledSteps(Trace trace);

  Step at(std::int64_t batch_size);
  /// Traces this batch to see whether at() was right about it. If not, at() traces from now on.
  bool confirm(std::int64_t batch_size);
  /// More than this takes too long to trace, where the ops themselves grow with the batch.
  [[nodiscard]] std::int64_t largest_traceable_batch() const;

 private:
  const Step& traced(std::int64_t batch_size);

  Trace trace_;
  std::map<std::int64_t, Step> traced_;
  bool is_linear_ = false;
};

}  // namespace ebbtide::planner

#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <string>
#include <utility>

namespace ebbtide {

/// The step cannot be run inside the budget. The model stays usable.
class BudgetError : public c10::OutOfMemoryError {
 public:
  BudgetError(std::string message, std::int64_t minimum)
      : c10::OutOfMemoryError(std::move(message)), minimum_bytes(minimum) {}

  /// No smaller budget can work. The rest of the step may turn out to need more.
  std::int64_t minimum_bytes;
};

}  // namespace ebbtide

#pragma once

#include <memory>
#include <optional>

#include "runtime/transfer/transfer.h"

namespace ebbtide::runtime {

/// All that the runtime needs from a device's maker and cannot get from the framework.
struct Driver {
  /// `bytes_per_second` replaces the measured rate. Throws std::runtime_error, naming the call that
  /// failed, if the device cannot be used.
  std::unique_ptr<TransferBackend> (*make_transfer)(int device,
                                                    std::optional<double> bytes_per_second,
                                                    Warn warn);
  /// Work for this stream is being recorded into a graph, not run.
  bool (*is_capturing)(void* native_stream);
  /// A named range on this thread, for the maker's profilers.
  void (*push_range)(const char* name);
  void (*pop_range)();
};

/// A range for a scope, if there is a driver.
class NamedRange {
 public:
  NamedRange(const Driver* driver, const char* name) : driver_(driver) {
    if (driver_ != nullptr) driver_->push_range(name);
  }
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange() {
    if (driver_ != nullptr) driver_->pop_range();
  }

 private:
  const Driver* driver_;
};

}  // namespace ebbtide::runtime

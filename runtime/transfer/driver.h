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
  /// Lets this thread query and wait for events while some other work is being captured, which
  /// would otherwise spoil that capture. The second takes what the first returned.
  int (*ignore_captures)();
  void (*heed_captures)(int earlier_mode);
  /// A named range on this thread, for the maker's profilers.
  void (*push_range)(const char* name);
  void (*pop_range)();
  /// The most blocks of this size that the device runs at once; 0 if it cannot tell.
  int (*resident_blocks)(int device, int block_threads);
};

/// Driver::ignore_captures for a scope, if there is a driver.
class OutsideCaptures {
 public:
  explicit OutsideCaptures(const Driver* driver)
      : driver_(driver), earlier_mode_(driver == nullptr ? 0 : driver->ignore_captures()) {}
  OutsideCaptures(const OutsideCaptures&) = delete;
  OutsideCaptures& operator=(const OutsideCaptures&) = delete;
  ~OutsideCaptures() {
    if (driver_ != nullptr) driver_->heed_captures(earlier_mode_);
  }

 private:
  const Driver* driver_;
  int earlier_mode_;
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

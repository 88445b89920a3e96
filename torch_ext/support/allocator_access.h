// What torch offers of an accelerator's allocator only through its CUDA headers or through Python.
// Python's bindings fill this in.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

namespace ebbtide::torch_ext {

struct AllocatorAccess {
  /// Called on the thread whose request is about to be refused. If it throws, the request ends in
  /// some exception that is no c10::OutOfMemoryError.
  using RefusalObserver = void (*)(std::int64_t wanted_bytes, std::int64_t limit_bytes);

  /// The share of the device's memory that the allocator may take, if that is known.
  std::optional<double> (*memory_fraction)(c10::Device) = [](c10::Device) {
    return std::optional<double>();
  };
  /// Adds the observer for good, unless one was added before. False if that cannot be done.
  bool (*observe_refusals)(c10::DeviceType, RefusalObserver) =
      [](c10::DeviceType, RefusalObserver) { return false; };
};

/// The one instance is in the library.
AllocatorAccess& allocator_access();

}  // namespace ebbtide::torch_ext

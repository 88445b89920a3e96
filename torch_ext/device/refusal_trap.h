#pragma once

#include <c10/core/DeviceType.h>

#include <cstdint>

namespace ebbtide::torch_ext {

/// For a scope, turns the allocator's refusals on this thread into an exception that torch's
/// kernels do not catch. A request for more than the whole device is ignored: every run and every
/// thread is refused that alike.
class RefusalTrap {
 public:
  /// Returns whether traps work on this kind of device from now on.
  static bool install(c10::DeviceType type);

  /// One that is not armed only takes note.
  explicit RefusalTrap(bool is_armed);
  RefusalTrap(const RefusalTrap&) = delete;
  RefusalTrap& operator=(const RefusalTrap&) = delete;
  ~RefusalTrap();

  void disarm() { is_armed_ = false; }
  [[nodiscard]] bool has_seen_refusal() const { return has_seen_refusal_; }

 private:
  static void before_refusal(std::int64_t wanted_bytes, std::int64_t limit_bytes);

  RefusalTrap* outer_;
  bool is_armed_;
  bool has_seen_refusal_ = false;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include "cuda/driver.h"

// The driver's handle, which the runtime's headers do not declare.
struct CUctx_st;

namespace ebbtide::cuda {

/// Sets this thread's cudaStreamCaptureMode and returns the earlier one. It makes no context, and
/// does nothing where there is no driver.
int exchange_capture_mode(int mode) noexcept;

/// Makes a device current for a scope. It then puts back the thread's context, which may be none:
/// cudaSetDevice would make one on the earlier device, and take hundreds of MiB there.
/// Calls in the scope do not spoil a graph capture that is under way on another stream.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  runtime::OutsideCaptures outside_captures_{&driver()};
  CUctx_st* previous_ = nullptr;
};

}  // namespace ebbtide::cuda

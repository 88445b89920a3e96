#pragma once

// The driver's handle, which the runtime's headers do not declare.
struct CUctx_st;

namespace ebbtide::cuda {

/// Makes a device current for a scope. It then puts back the thread's context, which may be none:
/// cudaSetDevice would make one on the earlier device, and take hundreds of MiB there.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUctx_st* previous_ = nullptr;
};

}  // namespace ebbtide::cuda

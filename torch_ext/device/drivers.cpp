#include "torch_ext/device/drivers.h"

#include <array>

#ifdef EBBTIDE_HAS_CUDA
#include "cuda/driver.h"
#endif

namespace ebbtide::torch_ext {
namespace {

std::array<const runtime::Driver*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> registered_drivers{};

}  // namespace

const runtime::Driver* find_driver(c10::DeviceType type) {
#ifdef EBBTIDE_HAS_CUDA
  // A torch for ROCm calls its devices CUDA too.
  if (type == c10::kCUDA && cuda::is_runtime_loaded()) return &cuda::driver();
#endif
  return registered_drivers.at(static_cast<std::size_t>(type));
}

void register_driver(c10::DeviceType type, const runtime::Driver& driver) {
  registered_drivers.at(static_cast<std::size_t>(type)) = &driver;
}

}  // namespace ebbtide::torch_ext

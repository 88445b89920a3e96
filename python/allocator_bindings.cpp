#include "python/allocator_bindings.h"

#include "python/bindings.h"

namespace ebbtide::torch_ext {
namespace {

py::object torch_internal(const char* name) {
  return py::module_::import("ebbtide._torch_internals").attr(name);
}

std::optional<double> read_memory_fraction(c10::Device device) {
  const py::gil_scoped_acquire gil;
  const py::object fraction = torch_internal("memory_fraction")(
      c10::DeviceTypeName(device.type(), true), static_cast<int>(device.index()));
  return fraction.is_none() ? std::nullopt : std::optional(fraction.cast<double>());
}

bool attach_observer(c10::DeviceType type, AllocatorAccess::RefusalObserver observer) {
  const py::gil_scoped_acquire gil;
  const py::cpp_function in_python(
      [observer](std::int64_t /*device*/, std::int64_t wanted_bytes, std::int64_t limit_bytes,
                 std::int64_t /*free_bytes*/) { observer(wanted_bytes, limit_bytes); });
  return torch_internal("observe_refusals")(c10::DeviceTypeName(type, true), in_python)
      .cast<bool>();
}

}  // namespace

AllocatorAccess allocator_access_through_python() {
  return {.memory_fraction = &read_memory_fraction, .observe_refusals = &attach_observer};
}

}  // namespace ebbtide::torch_ext

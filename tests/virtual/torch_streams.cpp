#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <string_view>

#include "tests/virtual/torch_device.h"

namespace ebbtide::virtual_device {
namespace {

/// Null is the default stream.
thread_local std::array<Stream*, kDeviceCount> current_streams{};

int index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDeviceCount, "there is no ", device);
  return device.has_index() ? device.index() : current_device();
}

c10::Stream to_torch(const Stream& stream) {
  // Torch takes id 0 for the default stream on every device.
  return c10::Stream(c10::Stream::UNSAFE, {kType, static_cast<c10::DeviceIndex>(stream.device)},
                     stream.id < kDeviceCount ? 0 : stream.id);
}

Event& event_of(void* event) {
  return *static_cast<Event*>(event);
}

/// Tells Ebbtide's waits from autograd's and the test's, so that a test can leave them out.
std::string caller_at(void* address) {
  Dl_info library{};
  dladdr(address, &library);
  return std::string_view(library.dli_fname).ends_with("/libebbtide.so") ? "ebbtide " : "";
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }

  [[nodiscard]] c10::Device getDevice() const override {
    return {kType, static_cast<c10::DeviceIndex>(current_device())};
  }
  void setDevice(c10::Device device) const override { Machine::bound_device() = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    Machine::bound_device() = static_cast<unsigned char>(device.index());
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return to_torch(current_stream(index_of(device)));
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    const auto lock = lock_machine();
    return to_torch(Machine::get().default_stream(index_of(device)));
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const auto lock = lock_machine();
    return to_torch(Machine::get().new_stream(index_of(device), "user", false));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    current_streams.at(stream.device_index()) = &stream_of(stream);
    return before;
  }
  /// As on CUDA, the default stream's is null, which means that of the current device.
  [[nodiscard]] void* getStreamNativeHandle(const c10::Stream stream) const override {
    return stream.id() == 0 ? nullptr : &stream_of(stream);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const auto lock = lock_machine();
    Machine::get().synchronize(stream_of(stream));
  }
  void synchronizeDevice(const c10::DeviceIndex device) const override {
    const auto lock = lock_machine();
    Machine::get().synchronize_device(index_of({kType, device}));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    const auto lock = lock_machine();
    block_cache(data.device().index()).record_stream(data.get(), stream_of(stream));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*device*/,
              const c10::EventFlag flag) const override {
    const auto lock = lock_machine();
    if (*event == nullptr) {
      *event = new Event{stream.device_index(), flag != c10::EventFlag::PYTORCH_DEFAULT};
    }
    TORCH_CHECK(event_of(*event).device == stream.device_index(), "the event is another device's");
    Machine::get().record(event_of(*event), stream_of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const std::string caller = caller_at(__builtin_return_address(0));
    const auto lock = lock_machine();
    Machine::get().wait(stream_of(stream), event_of(event), caller);
  }
  bool queryEvent(void* event) const override {
    const auto lock = lock_machine();
    Machine::get().note_unsafe_call("querying an event");
    return Machine::get().query(event_of(event));
  }
  void synchronizeEvent(void* event) const override {
    const auto lock = lock_machine();
    Machine::get().note_unsafe_call("waiting for an event");
    Machine::get().synchronize(event_of(event));
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*device*/) const override {
    for (void* event : {start, end}) {
      TORCH_CHECK(event_of(event).is_timed && queryEvent(event), "an event is not timed or over");
    }
    return 1e3 * (event_of(end).at_seconds - event_of(start).at_seconds);
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

}  // namespace

int current_device() {
  return std::max(Machine::bound_device(), 0);
}

Stream& current_stream(int device) {
  const auto lock = lock_machine();
  Stream* stream = current_streams.at(device);
  return stream != nullptr ? *stream : Machine::get().default_stream(device);
}

Stream& stream_of(const c10::Stream& stream) {
  const auto lock = lock_machine();
  return stream.id() == 0 ? Machine::get().default_stream(stream.device_index())
                          : Machine::get().stream(static_cast<int>(stream.id()));
}

void register_streams() {
  const c10::impl::DeviceGuardImplRegistrar registered(kType, new Guard);
}

}  // namespace ebbtide::virtual_device

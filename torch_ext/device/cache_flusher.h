#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdint>

namespace ebbtide::torch_ext {

/// Keeps small tensors out of the segments that huge ones have left. The allocator would put them
/// there, and could then neither use the segment for the next huge tensor nor give it back. A flush
/// waits for the device, so this acts only while a few huge tensors would fill the card.
class CacheFlusher {
 public:
  /// `card_bytes` is all that the allocator can reserve.
  CacheFlusher(c10::Device device, std::int64_t card_bytes)
      : allocator_(c10::getDeviceAllocator(device.type())),
        device_(device),
        card_bytes_(card_bytes) {}

  /// An op has taken `rise_bytes` on top of `used_bytes`.
  void note_op(std::int64_t used_bytes, std::int64_t rise_bytes);
  /// What a step has shown holds for the next one too.
  void end_step() {
    if (crowded_steps_ > 0) --crowded_steps_;
  }
  /// Call it after any evictions, and before the allocations that they make room for.
  void before_allocating() {
    if (crowded_steps_ > 0) flush_if_much_is_idle();
  }

 private:
  void flush_if_much_is_idle();
  [[nodiscard]] std::int64_t idle_bytes() const;

  c10::DeviceAllocator* allocator_;
  c10::Device device_;
  std::int64_t card_bytes_;
  /// How many more steps to act in, counting the present one.
  int crowded_steps_ = 0;
  /// The least that has been idle since the last flush. That much lies between blocks in use.
  std::int64_t stuck_bytes_ = 0;
};

}  // namespace ebbtide::torch_ext

// The virtual machine as torch's PrivateUse1 device.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include "tests/virtual/block_cache.h"

namespace ebbtide::virtual_device {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

inline std::unique_lock<std::recursive_mutex> lock_machine() {
  return std::unique_lock(Machine::get().mutex);
}

void register_streams();
int current_device();
/// This thread's.
Stream& current_stream(int device);
Stream& stream_of(const c10::Stream& stream);

void register_allocator();
BlockCache& block_cache(int device);
/// Whether the memory is a block of some device.
bool is_device_memory(const c10::DataPtr& data);
/// While it is set, what a CPU kernel allocates on this thread comes from the current device. So
/// outputs and workspace count, and can run out in the middle of an op.
bool& is_in_kernel();

void register_generators();
const at::Generator& default_generator(int device);
/// Moves the generator on, and returns a seed for the numbers that it has passed.
std::uint64_t draw_seed(const at::Generator& generator);

void register_kernels();

}  // namespace ebbtide::virtual_device

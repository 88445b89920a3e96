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
/// Called before each refusal. If it returns true, the request ends in an exception that is not
/// torch's, as when an observer in Python raises one.
using RefusalObserver = bool (*)(std::int64_t wanted_bytes, std::int64_t limit_bytes);
RefusalObserver& refusal_observer();

/// What cuBLAS and cuDNN add to an op's kernel.
struct LibraryCall {
  c10::DataPtr workspace;
  /// Not 0 if the kernel is another than the usual one. Equal numbers mean equal bits.
  std::uint64_t variant = 0;
};

/// `shape_key` is equal for equal shapes of the op's arguments.
LibraryCall call_library(const std::string& op_name, std::uint64_t shape_key);
/// Empties every thread's cache of convolution engines.
void forget_engines();

void register_generators();
const at::Generator& default_generator(int device);
/// Moves the generator on, and returns a seed for the numbers that it has passed.
std::uint64_t draw_seed(const at::Generator& generator);

void register_kernels();
void register_rnn();

}  // namespace ebbtide::virtual_device

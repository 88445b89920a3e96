#include "torch_ext/device/allocator_rules.h"

#include <ATen/Context.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <limits>
#include <string>

#include "torch_ext/support/allocator_access.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

using AllocatorConfig = c10::CachingAllocator::AcceleratorAllocatorConfig;

// The allocator hands out up to 1 MiB more than a large tensor asks for, and an op makes a few.
constexpr std::int64_t kUsualRoundingBytes = std::int64_t{4} << 20;

/// Null if the allocator counts. Torch has no generic way to ask, so this tries it with one byte.
const char* fault_of_allocator(c10::Device device) {
  at::globalContext().lazyInitDevice(device.type());
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(device.type());
  const auto in_use = [&] { return allocator->getDeviceStats(device.index()).allocated_bytes[0]; };
  c10::CachingAllocator::Stat before;
  try {
    before = in_use();
  } catch (const c10::Error&) {
    return "a pluggable allocator, which keeps no statistics. Leave out change_current_allocator";
  }
  try {
    const c10::DeviceGuard on_device(device);
    allocator->allocate(1);
  } catch (const c10::OutOfMemoryError&) {
    // Only statistics from earlier can tell.
    if (before.allocated > 0) return nullptr;
  }
  const c10::CachingAllocator::Stat after = in_use();
  if (after.allocated > before.allocated) return nullptr;
  if (after.allocated == 0 && after.peak > 0) {
    return "the cudaMallocAsync allocator, which does not say what each op takes. Remove "
           "backend:cudaMallocAsync from PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF";
  }
  return "an allocator whose caching is off, which then counts nothing. Unset "
         "PYTORCH_NO_CUDA_MEMORY_CACHING, and leave out caching_allocator_enable(False)";
}

/// The share of the device's memory that this process has limited itself to.
double memory_fraction(c10::Device device) {
  if (const std::optional<double> known = allocator_access().memory_fraction(device)) return *known;
  const c10::CachingAllocator::ConfigTokenizer words(AllocatorConfig::last_allocator_settings());
  // A setting is its key, a colon and its value.
  for (std::size_t at = 0; at + 2 < words.size(); ++at) {
    if (words[at] == "per_process_memory_fraction") return words.toDouble(at + 2);
  }
  return 1;
}

}  // namespace

void refuse_uncounted_allocator(c10::Device device) {
  const char* fault = fault_of_allocator(device);
  TORCH_CHECK(fault == nullptr, "ebbtide: no budget can be kept on ", device, " under ", fault,
              ".");
}

void refuse_uncounted_allocator(c10::ArrayRef<at::Tensor> weights) {
  const auto found = std::ranges::find_if(weights, [](const at::Tensor& weight) {
    return weight.defined() && !weight.is_cpu() && !weight.is_meta() && is_plain(weight);
  });
  if (found != weights.end()) refuse_uncounted_allocator(found->device());
}

std::int64_t unreserved_bytes(c10::Device device) {
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(device.type());
  const auto [free_bytes, total_bytes] = allocator->getMemoryInfo(device.index());
  const auto allowed_bytes =
      static_cast<std::int64_t>(memory_fraction(device) * static_cast<double>(total_bytes));
  return std::min(
      static_cast<std::int64_t>(free_bytes),
      allowed_bytes - allocator->getDeviceStats(device.index()).reserved_bytes[0].current);
}

BlockRounding block_rounding() {
  BlockRounding rounding{.op_bytes = kUsualRoundingBytes};
  // A block above max_split_size_mb is handed out whole.
  if (AllocatorConfig::max_split_size() != std::numeric_limits<std::size_t>::max()) {
    rounding.op_bytes += static_cast<std::int64_t>(AllocatorConfig::max_non_split_rounding_size());
  }
  // Sizes go up to the next of so many equal steps between two powers of two.
  for (const std::size_t divisions : AllocatorConfig::roundup_power2_divisions()) {
    if (divisions > 1)
      rounding.share = std::max(rounding.share, 1 / static_cast<double>(divisions));
  }
  return rounding;
}

}  // namespace ebbtide::torch_ext

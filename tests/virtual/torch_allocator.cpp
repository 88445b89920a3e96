#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <stdexcept>

#include "tests/virtual/torch_device.h"

namespace ebbtide::virtual_device {
namespace {

c10::Allocator* real_cpu_allocator = nullptr;

bool free_block(void* start) {
  const auto lock = lock_machine();
  for (int device = 0; device < kDeviceCount; ++device) {
    if (block_cache(device).free(start)) return true;
  }
  return false;
}

void release_block(void* start) {
  if (start != nullptr) free_block(start);
}

void report_refusal(std::size_t size) {
  const auto limit_bytes = static_cast<std::int64_t>(Machine::get().behaviour.capacity_bytes);
  if (refusal_observer() != nullptr &&
      refusal_observer()(static_cast<std::int64_t>(size), limit_bytes)) {
    throw std::runtime_error("an observer of refusals raised an exception");
  }
}

c10::DataPtr allocate_block(std::size_t size, c10::Device claimed_device) {
  const auto lock = lock_machine();
  const int device = current_device();
  void* start = nullptr;
  if (size > 0) {
    start = block_cache(device).allocate(static_cast<std::int64_t>(size), current_stream(device));
    if (start == nullptr) report_refusal(size);
    TORCH_CHECK_WITH(OutOfMemoryError, start != nullptr,
                     "The virtual device is out of memory. Tried to allocate ", size, " bytes.");
  }
  return {start, start, &release_block, claimed_device};
}

c10::CachingAllocator::Stat to_torch(const BlockCache::Gauge& gauge) {
  c10::CachingAllocator::Stat stat;
  stat.current = gauge.current_bytes;
  stat.peak = gauge.peak_bytes;
  stat.allocated = gauge.ever_added_bytes;
  stat.freed = gauge.ever_added_bytes - gauge.current_bytes;
  return stat;
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    return allocate_block(size, {kType, static_cast<c10::DeviceIndex>(current_device())});
  }
  void copy_data(void* to, const void* from, std::size_t count) const override {
    std::memcpy(to, from, count);
  }
  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const auto lock = lock_machine();
    for (int device = 0; device < kDeviceCount; ++device) block_cache(device).empty();
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    const auto lock = lock_machine();
    block_cache(data.device().index()).record_stream(data.get(), stream_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto lock = lock_machine();
    ++Machine::get().counts["allocator queries"];
    const BlockCache::Figures& figures = block_cache(device).figures;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = to_torch(figures.allocated);
    stats.reserved_bytes[0] = to_torch(figures.reserved);
    stats.num_alloc_retries = figures.flushes;
    stats.num_ooms = figures.refusals;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const auto lock = lock_machine();
    BlockCache::Figures& figures = block_cache(device).figures;
    figures.allocated.ever_added_bytes = figures.reserved.ever_added_bytes = 0;
    figures.flushes = figures.refusals = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const auto lock = lock_machine();
    BlockCache::Figures& figures = block_cache(device).figures;
    figures.allocated.peak_bytes = figures.allocated.current_bytes;
    figures.reserved.peak_bytes = figures.reserved.current_bytes;
  }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const auto lock = lock_machine();
    ++Machine::get().counts["calls"];
    return {Machine::get().free_bytes(device),
            static_cast<std::size_t>(Machine::get().behaviour.capacity_bytes)};
  }
};

class KernelAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    return is_in_kernel() ? allocate_block(size, c10::kCPU) : real_cpu_allocator->allocate(size);
  }
  void copy_data(void* to, const void* from, std::size_t count) const override {
    std::memcpy(to, from, count);
  }
  /// oneDNN's workspace comes and goes this way, on the thread that asked for it.
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return [](void* start) {
      if (!is_in_kernel() || !free_block(start)) real_cpu_allocator->raw_deallocate(start);
    };
  }
};

}  // namespace

BlockCache& block_cache(int device) {
  // Never destroyed: tensors are freed up to the very end of the process.
  static auto* const caches =
      new std::array<BlockCache, kDeviceCount>{BlockCache(0), BlockCache(1)};
  return caches->at(device);
}

bool is_device_memory(const c10::DataPtr& data) {
  return data.get_deleter() == &release_block;
}

bool& is_in_kernel() {
  thread_local bool is_set = false;
  return is_set;
}

RefusalObserver& refusal_observer() {
  static RefusalObserver observer = nullptr;
  return observer;
}

void register_allocator() {
  c10::SetAllocator(kType, new DeviceAllocator);
  real_cpu_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new KernelAllocator, 1);
}

}  // namespace ebbtide::virtual_device

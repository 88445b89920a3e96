#include "torch_ext/device/cache_flusher.h"

#include <c10/core/AllocatorConfig.h>

#include <algorithm>

namespace ebbtide::torch_ext {
namespace {

constexpr std::int64_t kHugeOpsPerCard = 8;
// About so many tensors of one size are alive at once around a softmax or a loss.
constexpr std::int64_t kHugeOpsAtOnce = 5;
// A free segment that is smaller than this share of the card is left to be split.
constexpr std::int64_t kIdleSharesPerCard = 32;

}  // namespace

void CacheFlusher::note_op(std::int64_t used_bytes, std::int64_t rise_bytes) {
  const bool is_crowded = rise_bytes >= card_bytes_ / kHugeOpsPerCard &&
                          used_bytes + kHugeOpsAtOnce * rise_bytes > card_bytes_;
  // An expandable segment gives back its free pages wherever they are.
  if (is_crowded && !c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()) {
    crowded_steps_ = 2;
  }
}

void CacheFlusher::flush_if_much_is_idle() {
  const std::int64_t bytes = idle_bytes();
  stuck_bytes_ = std::min(stuck_bytes_, bytes);
  if (bytes - stuck_bytes_ < card_bytes_ / kIdleSharesPerCard) return;
  allocator_->emptyCache();
  stuck_bytes_ = idle_bytes();
}

std::int64_t CacheFlusher::idle_bytes() const {
  const auto stats = allocator_->getDeviceStats(device_.index());
  return stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
}

}  // namespace ebbtide::torch_ext

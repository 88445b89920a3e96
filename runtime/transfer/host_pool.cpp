#include "runtime/transfer/host_pool.h"

#include <ebbtide/bytes.h>

#include <algorithm>
#include <utility>

namespace ebbtide::runtime {
namespace {

constexpr std::int64_t kSmallestSlabBytes = std::int64_t{16} << 20;
constexpr std::int64_t kLargestSlabBytes = std::int64_t{512} << 20;

}  // namespace

HostPool::HostPool(TransferBackend& backend, std::int64_t budget_bytes, Warn warn)
    : backend_(backend), budget_bytes_(budget_bytes), warn_(std::move(warn)) {}

void HostPool::reserve(std::int64_t bytes) {
  while (slab_bytes_ < std::min(bytes, budget_bytes_)) {
    const std::int64_t wanted_bytes = std::max(bytes - slab_bytes_, slab_bytes_ / 4);
    const HostExtent slab = backend_.allocate_slab(
        std::min(std::clamp(wanted_bytes, kSmallestSlabBytes, kLargestSlabBytes),
                 budget_bytes_ - slab_bytes_));
    if (slab.empty()) {
      budget_bytes_ = slab_bytes_;
      warn_("the host has no more memory for offload; going on with " + format_bytes(slab_bytes_));
      return;
    }
    slab_bytes_ += std::ssize(slab);
    slab_starts_.insert(slab.data());
    free_bytes_at_.emplace(slab.data(), slab.size());
  }
}

std::optional<HostBlock> HostPool::allocate(std::int64_t bytes) {
  if (bytes <= available_bytes()) reserve(used_bytes_ + bytes);
  if (bytes > available_bytes()) return std::nullopt;
  used_bytes_ += bytes;
  HostBlock block;
  for (auto missing = static_cast<std::size_t>(bytes); missing > 0;) {
    // One extent if any is large enough; otherwise the first one, and again.
    auto free = std::ranges::find_if(free_bytes_at_, [&](auto& f) { return f.second >= missing; });
    if (free == free_bytes_at_.end()) free = free_bytes_at_.begin();
    const auto [start, size] = *free;
    free_bytes_at_.erase(free);
    const std::size_t taken = std::min(size, missing);
    if (taken < size) free_bytes_at_.emplace(start + taken, size - taken);
    block.emplace_back(start, taken);
    missing -= taken;
  }
  return block;
}

void HostPool::release(const HostBlock& block) {
  const auto merge_with_next = [&](auto free) {
    const auto next = std::next(free);
    // One copy must not cross from one slab into another, even where the two touch.
    if (next != free_bytes_at_.end() && free->first + free->second == next->first &&
        !slab_starts_.contains(next->first)) {
      free->second += next->second;
      free_bytes_at_.erase(next);
    }
  };
  for (const HostExtent extent : block) {
    used_bytes_ -= std::ssize(extent);
    const auto free = free_bytes_at_.emplace(extent.data(), extent.size()).first;
    merge_with_next(free);
    if (free != free_bytes_at_.begin()) merge_with_next(std::prev(free));
  }
}

}  // namespace ebbtide::runtime

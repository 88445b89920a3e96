#include "torch_ext/state/state_homes.h"

#include <algorithm>

#include "torch_ext/support/fork_count.h"

namespace ebbtide::torch_ext {

void StateHomes::set_aside(std::int64_t bytes) {
  activations_.lower_budget(budget_bytes_ - std::max(bytes, pool_.slab_bytes() - extra_bytes_));
}

Home StateHomes::allocate(std::int64_t bytes) {
  pool_.lower_budget(budget_bytes_ + extra_bytes_ - activations_.slab_bytes());
  Home home = allocate_in(pool_, bytes);
  set_aside(0);
  return home ? home : allocate_in(activations_, bytes);
}

Home StateHomes::allocate_in(runtime::HostPool& pool, std::int64_t bytes) {
  // Tensors of one size come in numbers, so a slab holds a whole number of them.
  constexpr std::int64_t kUsualSlabBytes = std::int64_t{64} << 20;
  const std::int64_t aligned_bytes = bytes + runtime::HostPool::kAlignmentBytes;
  const std::int64_t slab_bytes =
      std::max(kUsualSlabBytes / aligned_bytes, std::int64_t{1}) * aligned_bytes;
  const std::optional<runtime::HostBlock> block = pool.allocate_contiguous(bytes, slab_bytes);
  was_refused_ = was_refused_ || pool.was_refused();
  if (!block) return nullptr;
  if (!transfer_.can_address(block->front())) {
    was_refused_ = true;
    pool.release(*block);
    return nullptr;
  }
  return {block->front().data(),
          [owner = owner_.lock(), &pool, block = *block, forks = fork_count()](void*) {
            if (forks == fork_count()) pool.release_later(block);
          }};
}

}  // namespace ebbtide::torch_ext

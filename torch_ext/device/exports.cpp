#include "torch_ext/device/exports.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "torch_ext/device/storage_buffer.h"
#include "torch_ext/support/per_process.h"

namespace ebbtide::torch_ext {
namespace {

struct Exports {
  std::mutex mutex;
  std::unordered_multimap<const void*, WeakTensor> aliases_by_storage;
  /// Aliases that have ended are forgotten when there are this many in all.
  std::size_t pruning_count = 0;
  std::atomic<bool> is_empty = true;
};

}  // namespace

at::Tensor alias_for_export(const at::Tensor& tensor) {
  at::Tensor alias = tensor.tensor_data();
  auto& all = per_process<Exports>();
  const std::lock_guard lock(all.mutex);
  if (all.aliases_by_storage.size() >= all.pruning_count) {
    std::erase_if(all.aliases_by_storage, [](const auto& entry) { return entry.second.expired(); });
    all.pruning_count = 2 * all.aliases_by_storage.size();
  }
  all.aliases_by_storage.emplace(identity_of(alias), alias.getIntrusivePtr());
  all.is_empty = false;
  return alias;
}

bool has_live_export(const void* storage_identity) {
  auto& all = per_process<Exports>();
  if (all.is_empty) return false;
  const std::lock_guard lock(all.mutex);
  const auto [first, last] = all.aliases_by_storage.equal_range(storage_identity);
  return std::any_of(first, last, [](const auto& entry) { return !entry.second.expired(); });
}

}  // namespace ebbtide::torch_ext

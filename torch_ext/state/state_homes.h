#pragma once

#include <cstdint>
#include <memory>

#include "runtime/transfer/host_pool.h"

namespace ebbtide::torch_ext {

/// Contiguous host memory that the device can address. It stays valid while it is referred to.
using Home = std::shared_ptr<void>;

/// Gives state its place on the host. It shares the host budget with the pool for activations, but
/// has slabs of its own, which those cannot break up.
class StateHomes {
 public:
  /// Homes may take `extra_bytes` beyond the budget.
  StateHomes(runtime::TransferBackend& transfer, runtime::HostPool& activations,
             std::int64_t budget_bytes, std::int64_t extra_bytes, runtime::Warn warn)
      : transfer_(transfer),
        activations_(activations),
        budget_bytes_(budget_bytes),
        extra_bytes_(extra_bytes),
        pool_(transfer, budget_bytes + extra_bytes, std::move(warn)) {}

  /// Each home keeps the owner alive, which must own this, the back end and the other pool.
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }
  /// Activations get no more than the rest of the budget from now on.
  void set_aside(std::int64_t bytes);
  /// Null if the budget is used up, or the host gives or pins no more.
  Home allocate(std::int64_t bytes);
  /// The host has refused memory, or refused to pin it.
  [[nodiscard]] bool was_refused() const { return was_refused_; }

 private:
  Home allocate_in(runtime::HostPool& pool, std::int64_t bytes);

  runtime::TransferBackend& transfer_;
  runtime::HostPool& activations_;
  std::int64_t budget_bytes_;
  std::int64_t extra_bytes_;
  runtime::HostPool pool_;
  std::weak_ptr<void> owner_;
  bool was_refused_ = false;
};

}  // namespace ebbtide::torch_ext

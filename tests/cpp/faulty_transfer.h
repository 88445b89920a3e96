#pragma once

#include <limits>
#include <stdexcept>
#include <utility>

#include "runtime/transfer/cpu_transfer.h"

namespace ebbtide::runtime {

struct Faults {
  std::int64_t most_slab_bytes = std::numeric_limits<std::int64_t>::max();
  /// Each counts down by copy; the copy that finds 0 fails.
  int good_copies_out = -1;
  int good_copies_in = -1;
  /// Allocated so far.
  std::int64_t slab_bytes = 0;
};

/// The CPU back end, with its real threads, failing as told.
class FaultyTransfer final : public TransferBackend {
 public:
  explicit FaultyTransfer(Faults& faults) : faults_(faults) {}

  HostExtent allocate_slab(std::int64_t bytes) override {
    if (faults_.slab_bytes + bytes > faults_.most_slab_bytes) return {};
    faults_.slab_bytes += bytes;
    return real_->allocate_slab(bytes);
  }
  std::unique_ptr<Copy> copy_out(const void* device, const HostBlock& host) override {
    return faults_.good_copies_out-- == 0 ? std::make_unique<Failed>()
                                          : real_->copy_out(device, host);
  }
  std::unique_ptr<Copy> copy_in(void* device, const HostBlock& host) override {
    return faults_.good_copies_in-- == 0 ? std::make_unique<Failed>()
                                         : real_->copy_in(device, host);
  }
  void set_compute_stream(void* /*native_stream*/) override {}
  double bytes_per_second() override { return real_->bytes_per_second(); }
  double stall_seconds() override { return real_->stall_seconds(); }
  void reset_stall_seconds() override { real_->reset_stall_seconds(); }

 private:
  struct Failed final : Copy {
    void await() override { throw std::runtime_error("the link is down"); }
  };

  Faults& faults_;
  std::unique_ptr<TransferBackend> real_ = make_cpu_transfer(1e9);
};

}  // namespace ebbtide::runtime

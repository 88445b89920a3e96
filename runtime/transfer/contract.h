// The rules of transfer.h as programs. The tests run them on every back end, and `ebbtide check` on
// the user's own device.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/transfer/transfer.h"

namespace ebbtide::runtime {

using Bytes = std::vector<std::byte>;

/// Memory and compute on the back end's device, reached without the back end.
class DeviceAccess {
 public:
  virtual ~DeviceAccess() = default;

  /// Makes a block that lives as long as this object.
  virtual void* upload(const Bytes& bytes) = 0;
  virtual Bytes download(void* block, std::size_t size) = 0;
  /// These two run on the compute stream, on whole blocks. The host need not wait for them.
  virtual void fill(void* block, int byte, std::size_t size) = 0;
  virtual void duplicate(void* to, void* from, std::size_t size) = 0;
};

struct TransferRule {
  std::string_view name;
  bool (*holds)(DeviceAccess&, TransferBackend&);
};

std::span<const TransferRule> transfer_rules();

/// One of the rules. Each copy has compute right before and right after it, on the same memory, and
/// the host block is used twice. So every wait that a back end makes is needed here.
bool copies_between_compute(DeviceAccess& device, TransferBackend& backend);

/// Bytes that differ from place to place, and from seed to seed.
Bytes pattern(std::size_t size, std::size_t seed);

}  // namespace ebbtide::runtime

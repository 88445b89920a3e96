// What the runtime needs from the framework that owns the tensors.
#pragma once

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <limits>
#include <span>
#include <stdexcept>
#include <vector>

#include "runtime/support/pool.h"

namespace ebbtide::runtime {

/// A reference to one storage on the device. It keeps the storage alive only while it is held.
class Buffer {
 public:
  virtual ~Buffer() = default;

  /// No other storage has this identity for as long as this Buffer exists.
  [[nodiscard]] virtual const void* identity() const = 0;
  /// Starts keeping the storage alive. Returns false if it is gone already.
  virtual bool hold() = 0;
  virtual void let_go() = 0;
  /// Whether anything but this Buffer keeps the storage alive.
  [[nodiscard]] virtual bool is_shared() const = 0;

  // The rest need a storage that is alive.

  virtual void* data() = 0;
  [[nodiscard]] virtual std::int64_t bytes() const = 0;
  /// Whether code outside the framework has a pointer to it, and so may write at any time.
  [[nodiscard]] virtual bool is_exported() const = 0;
  /// Whether its pointer was expected to stay untaken, and has not.
  [[nodiscard]] virtual bool was_exposed() const { return false; }
  /// Whether the framework knows of a write or a resize since forget_writes().
  [[nodiscard]] virtual bool was_written() const = 0;
  virtual void forget_writes() = 0;
  /// For a storage that has no bytes on the device. It gets those of `other`, which is left empty.
  virtual void take_bytes_of(Buffer& other) = 0;
};

using BufferPtr = Pooled<Buffer>;
using Buffers = boost::container::small_vector<BufferPtr, 2>;

/// The bytes of a storage that a strided view covers: one run, repeated along each dimension.
struct Region {
  struct Dimension {
    std::int64_t count = 0;
    std::int64_t stride_bytes = 0;
  };

  std::int64_t offset_bytes = 0;
  std::int64_t run_bytes = 0;
  std::vector<Dimension> dimensions;

  /// Just past the last byte.
  [[nodiscard]] std::int64_t end_bytes() const {
    std::int64_t end = offset_bytes + run_bytes;
    for (const auto& [count, stride_bytes] : dimensions) end += (count - 1) * stride_bytes;
    return end;
  }
};

/// A replay needs a lent input that its owner has taken back; see OpCall::reads_lent_input.
class LentInputAway : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An op with its arguments and settings, ready to run again.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Returns one held buffer for each output, or null for the one that is written into an input.
  virtual Buffers replay(std::span<Buffer* const> inputs) = 0;
  /// Asked before each replay: what a library may take beside the outputs, on a thread that is new
  /// to it.
  virtual std::int64_t start_up_bytes() { return 0; }
};

/// The device's reasons to stay some way below the budget.
struct Headroom {
  /// Above this level the device is likely to run short, whatever the budget.
  std::int64_t ceiling_bytes = std::numeric_limits<std::int64_t>::max();
  /// An op may take this much more than last time, through the allocator's rounding.
  std::int64_t rounding_bytes = 0;
  /// Any block may be larger than its value by this share, so sizes no longer add up to what is
  /// used.
  double rounding_share = 0;

  /// The level to aim for, with room for that many roundings.
  [[nodiscard]] std::int64_t aim_bytes(std::int64_t budget_bytes, int roundings) const {
    constexpr std::int64_t kMostRoundingsPerBudget = 48;
    return std::min(budget_bytes, ceiling_bytes) -
           roundings * std::min(rounding_bytes, budget_bytes / kMostRoundingsPerBudget);
  }
};

class Device {
 public:
  virtual ~Device() = default;

  /// The memory in use, which the budget limits. On an accelerator this asks the allocator.
  virtual std::int64_t used_bytes() = 0;
  /// What the program holds beside that: a step may yet turn out to read it, or never.
  virtual std::int64_t uncounted_bytes() { return 0; }
  /// Brings used_bytes() up to date, if it can lag behind. Called before anything is evicted.
  virtual void recount() {}
  /// The answer changes only between steps.
  [[nodiscard]] virtual Headroom headroom() const { return {}; }
  /// Both return held buffers.
  virtual BufferPtr allocate(std::int64_t bytes) = 0;
  virtual BufferPtr clone(Buffer& source) = 0;
  /// A hash of the contents.
  virtual std::uint64_t fingerprint(Buffer& buffer) = 0;
  /// A hash that covers the region, and perhaps more of the storage.
  virtual std::uint64_t fingerprint_region(Buffer& buffer, const Region& /*region*/) {
    return fingerprint(buffer);
  }
};

}  // namespace ebbtide::runtime

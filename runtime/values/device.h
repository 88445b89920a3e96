// What the runtime needs from the framework that owns the tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

namespace ebbtide::runtime {

/// A reference to one storage on the device: weak, or strong while it is held.
class Buffer {
 public:
  virtual ~Buffer() = default;

  /// No other storage has this identity for as long as this Buffer exists.
  [[nodiscard]] virtual const void* identity() const = 0;
  /// False if the storage is gone already.
  virtual bool hold() = 0;
  virtual void let_go() = 0;
  /// Whether anything but this Buffer keeps the storage alive.
  [[nodiscard]] virtual bool is_shared() const = 0;

  // The rest need a storage that is alive.

  virtual void* data() = 0;
  [[nodiscard]] virtual std::int64_t bytes() const = 0;
  /// Code outside the framework has a pointer to it, and may write at any time.
  [[nodiscard]] virtual bool is_exported() const = 0;
  /// The framework knows of a write or a resize since forget_writes().
  [[nodiscard]] virtual bool was_written() const = 0;
  virtual void forget_writes() = 0;
};

/// An op with its arguments and settings, ready to run again.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Returns one held buffer for each output, or null for the one that is written into an input.
  virtual std::vector<std::unique_ptr<Buffer>> replay(std::span<Buffer* const> inputs) = 0;
};

/// Reasons to stay below the budget.
struct Headroom {
  /// Above this level the device has proved to run short, whatever the budget.
  std::int64_t ceiling_bytes = std::numeric_limits<std::int64_t>::max();
  /// An op may take this much more than last time, through the allocator's rounding.
  std::int64_t rounding_bytes = 0;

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

  /// What the budget is compared with.
  virtual std::int64_t used_bytes() = 0;
  /// Called before anything is evicted, in case used_bytes() lags behind.
  virtual void recount() {}
  /// It changes only between steps.
  [[nodiscard]] virtual Headroom headroom() const { return {}; }
  /// Both return held buffers.
  virtual std::unique_ptr<Buffer> allocate(std::int64_t bytes) = 0;
  virtual std::unique_ptr<Buffer> clone(Buffer& source) = 0;
  /// A hash of the contents.
  virtual std::uint64_t fingerprint(Buffer& buffer) = 0;
  /// A hash of enough of the contents to tell one draw of random numbers from another. The draw may
  /// have filled only a part.
  virtual std::uint64_t sample(Buffer& buffer, bool /*is_partial*/) { return fingerprint(buffer); }
};

}  // namespace ebbtide::runtime

// Checksums of what is on the device, which an accelerator takes without the host waiting.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/values/device.h"

namespace ebbtide::runtime {

/// The bytes of a storage that a checksum covers: all, or one cache line in each period.
struct Sample {
  static constexpr std::int64_t kLineBytes = 64;
  /// A prime, so that the lines of a sample fall on every column of a tall matrix.
  static constexpr std::int64_t kLinesPerPeriod = 67;
  static constexpr std::int64_t kPeriodBytes = kLineBytes * kLinesPerPeriod;
  /// Up to this size, covering all costs about as little.
  static constexpr std::int64_t kLargestWholeBytes = 2 * kPeriodBytes;

  /// Of the first line, within the first period. Empty for all bytes.
  std::optional<std::int16_t> offset_bytes;
};

/// What it points to is empty until the device has delivered it.
using Checksum = std::shared_ptr<const std::optional<std::uint64_t>>;

class Checksummer {
 public:
  virtual ~Checksummer() = default;

  /// Takes what device memory the step's checksums will need, while there is room.
  virtual void begin_step() {}
  /// Covers the contents as they are after all work submitted so far. The buffer may be freed at
  /// once.
  virtual Checksum start(Buffer& buffer, Sample sample) = 0;
  /// Delivers every checksum that has been started. It waits for the device at most once.
  virtual void finish() {}
};

}  // namespace ebbtide::runtime

#include <array>
#include <cstring>

#include "torch_ext/device/checksummers.h"
#include "torch_ext/support/xxhash.h"

namespace ebbtide::torch_ext {
namespace {

using runtime::Sample;

/// Lines are gathered before they are hashed, so that their cache misses overlap.
std::uint64_t hash_lines(const char* data, std::int64_t bytes, std::int64_t offset_bytes) {
  constexpr std::int64_t kBatchBytes = 64 * Sample::kLineBytes;
  std::array<char, kBatchBytes> batch;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::uint64_t hash = 0;
  std::int64_t at = offset_bytes;
  const auto has_line = [&] { return at + Sample::kLineBytes <= bytes; };
  while (has_line()) {
    std::int64_t filled_bytes = 0;
    for (; has_line() && filled_bytes < kBatchBytes; at += Sample::kPeriodBytes) {
      std::memcpy(batch.data() + filled_bytes, data + at, Sample::kLineBytes);
      filled_bytes += Sample::kLineBytes;
    }
    hash = XXH3_64bits_withSeed(batch.data(), filled_bytes, hash);
  }
  return at < bytes ? XXH3_64bits_withSeed(data + at, bytes - at, hash) : hash;
}

class CpuChecksummer final : public runtime::Checksummer {
 public:
  runtime::Checksum start(runtime::Buffer& buffer, Sample sample) override {
    const auto* data = static_cast<const char*>(buffer.data());
    return std::make_shared<std::optional<std::uint64_t>>(
        sample.offset_bytes ? hash_lines(data, buffer.bytes(), *sample.offset_bytes)
                            : XXH3_64bits(data, buffer.bytes()));
  }
};

}  // namespace

std::unique_ptr<runtime::Checksummer> make_cpu_checksummer() {
  return std::make_unique<CpuChecksummer>();
}

}  // namespace ebbtide::torch_ext

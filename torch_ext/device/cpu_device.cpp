#define XXH_INLINE_ALL
#include <xxhash.h>

#include <unordered_map>

#include "runtime/support/stopwatch.h"
#include "runtime/transfer/cpu_transfer.h"
#include "runtime/transfer/host_memory.h"
#include "torch_ext/device/cpu_ledger.h"
#include "torch_ext/device/managed_device.h"
#include "torch_ext/device/storage_buffer.h"

namespace ebbtide::torch_ext {
namespace {

class CpuDevice final : public ManagedDevice {
 public:
  CpuDevice() : ManagedDevice(c10::kCPU) {}

  std::int64_t total_bytes() override { return runtime::read_host_memory().total_bytes; }
  std::int64_t default_budget_bytes() override {
    return runtime::read_host_memory().available_bytes / 10 * 9 / runtime::ranks_on_host(1);
  }

  std::unique_ptr<runtime::TransferBackend> make_transfer(const Settings& settings,
                                                          const runtime::Warn& /*warn*/) override {
    return runtime::make_cpu_transfer(settings.link_bytes_per_second);
  }

  void begin_step(runtime::TransferBackend* /*transfer*/) override {
    account_ = std::make_shared<Account>();
    foreign_.clear();
  }

  [[nodiscard]] std::shared_ptr<Account> account() const override { return account_; }
  std::int64_t used_bytes() override { return account_->bytes; }

  std::int64_t charge(const c10::Storage& storage) override {
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    if (bytes == 0 || foreign_.contains(storage.unsafeGetStorageImpl())) return 0;
    if (const auto added_bytes = book(storage, account_)) return *added_bytes;
    foreign_.emplace(storage.unsafeGetStorageImpl(), Foreign{storage.getWeakStorageImpl(), bytes});
    account_->bytes += bytes;
    return bytes;
  }

  void recount() override {
    std::erase_if(foreign_, [&](const auto& entry) {
      const bool is_gone = entry.second.storage.expired();
      if (is_gone) account_->bytes -= entry.second.bytes;
      return is_gone;
    });
  }

  std::uint64_t fingerprint(runtime::Buffer& buffer) override {
    const c10::Storage storage = storage_of(buffer);
    return storage ? XXH3_64bits(storage.data(), storage.nbytes()) : 0;
  }

  /// A draw that starts at another point of the generator's sequence differs throughout.
  std::uint64_t sample(runtime::Buffer& buffer, bool is_partial) override {
    constexpr std::size_t kWindowBytes = 8192;
    const auto bytes = static_cast<std::size_t>(buffer.bytes());
    if (is_partial || bytes <= 2 * kWindowBytes) return fingerprint(buffer);
    const auto* data = static_cast<const char*>(buffer.data());
    return XXH3_64bits_withSeed(data + bytes - kWindowBytes, kWindowBytes,
                                XXH3_64bits(data, kWindowBytes));
  }

  OpExpectation expect_op(const OpSite& /*site*/) override {
    // With more, only the recount before an eviction is worth its time.
    constexpr std::size_t kFewStorages = 256;
    if (foreign_.size() <= kFewStorages) recount();
    return {};
  }

  void start_op(planner::OpId /*op*/) override { running_ = {}; }
  OpMeasurement finish_op(std::int64_t /*output_bytes*/) override {
    return {.seconds = running_.seconds()};
  }

 private:
  /// Memory from NumPy, a mapped file or another process.
  struct Foreign {
    WeakStorage storage;
    std::int64_t bytes;
  };

  std::shared_ptr<Account> account_ = std::make_shared<Account>();
  std::unordered_map<const void*, Foreign> foreign_;
  runtime::Stopwatch running_;
};

}  // namespace

std::unique_ptr<ManagedDevice> make_cpu_device() {
  return std::make_unique<CpuDevice>();
}

}  // namespace ebbtide::torch_ext

#include "runtime/transfer/cpu_transfer.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <limits>
#include <mutex>
#include <new>
#include <thread>

#include "runtime/support/stopwatch.h"

namespace ebbtide::runtime {
namespace {

using Clock = std::chrono::steady_clock;

/// A thread that runs copies in order, and reports none done before the link could have moved it.
class Lane {
 public:
  std::future<void> submit(std::function<void()> copy, double seconds) {
    const std::lock_guard lock(mutex_);
    busy_until_ = std::max(busy_until_, Clock::now()) + std::chrono::duration_cast<Clock::duration>(
                                                            std::chrono::duration<double>(seconds));
    jobs_.emplace_back([copy = std::move(copy), done_at = busy_until_] {
      copy();
      std::this_thread::sleep_until(done_at);
    });
    wake_.notify_one();
    return jobs_.back().get_future();
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return !jobs_.empty(); })) {
      std::packaged_task<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> jobs_;
  Clock::time_point busy_until_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

class CpuCopy final : public Copy {
 public:
  CpuCopy(std::future<void> done, double& stall_seconds)
      : done_(std::move(done)), stall_seconds_(stall_seconds) {}
  ~CpuCopy() override {
    if (done_.valid()) done_.wait();
  }

  void await() override {
    if (!done_.valid()) return;
    const Stopwatch waited;
    done_.get();
    stall_seconds_ += waited.seconds();
  }

 private:
  std::future<void> done_;
  double& stall_seconds_;
};

double measure_memcpy_bytes_per_second() {
  constexpr std::size_t kProbeBytes = 16 << 20;
  std::vector<char> from(kProbeBytes, 1);
  std::vector<char> to(kProbeBytes, 0);
  double seconds = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 3; ++round) {
    const Stopwatch copying;
    std::memcpy(to.data(), from.data(), kProbeBytes);
    // Keeps the compiler from leaving the copy out.
    asm volatile("" : : "r"(to.data()) : "memory");
    seconds = std::min(seconds, copying.seconds());
  }
  return kProbeBytes / seconds;
}

class CpuTransfer final : public TransferBackend {
 public:
  explicit CpuTransfer(std::optional<double> pace) : pace_bytes_per_second_(pace) {}

  HostExtent allocate_slab(std::int64_t bytes) override {
    const auto size = static_cast<std::size_t>(bytes);
    slabs_.emplace_back(new (std::nothrow) std::byte[size]);
    return slabs_.back() ? HostExtent(slabs_.back().get(), size) : HostExtent();
  }

  std::unique_ptr<Copy> copy_out(const void* device, const HostBlock& host) override {
    return start(out_lane_, host, [device](HostExtent extent, std::size_t offset) {
      std::memcpy(extent.data(), static_cast<const std::byte*>(device) + offset, extent.size());
    });
  }

  std::unique_ptr<Copy> copy_in(void* device, const HostBlock& host) override {
    return start(in_lane_, host, [device](HostExtent extent, std::size_t offset) {
      std::memcpy(static_cast<std::byte*>(device) + offset, extent.data(), extent.size());
    });
  }

  void set_compute_stream(void* /*native_stream*/) override {}

  double bytes_per_second() override {
    if (pace_bytes_per_second_) return *pace_bytes_per_second_;
    static const double measured = measure_memcpy_bytes_per_second();
    return measured;
  }

  double stall_seconds() override { return stall_seconds_; }
  void reset_stall_seconds() override { stall_seconds_ = 0; }

 private:
  template <typename CopyExtent>
  std::unique_ptr<Copy> start(Lane& lane, const HostBlock& host, CopyExtent copy_extent) {
    double bytes = 0;
    for (const HostExtent extent : host) bytes += static_cast<double>(extent.size());
    auto copy = [host, copy_extent] {
      std::size_t offset = 0;
      for (const HostExtent extent : host) {
        copy_extent(extent, offset);
        offset += extent.size();
      }
    };
    const double seconds = pace_bytes_per_second_ ? bytes / *pace_bytes_per_second_ : 0;
    return std::make_unique<CpuCopy>(lane.submit(std::move(copy), seconds), stall_seconds_);
  }

  std::optional<double> pace_bytes_per_second_;
  double stall_seconds_ = 0;
  std::vector<std::unique_ptr<std::byte[]>> slabs_;  // NOLINT(modernize-avoid-c-arrays)
  Lane out_lane_;
  Lane in_lane_;
};

}  // namespace

std::unique_ptr<TransferBackend> make_cpu_transfer(std::optional<double> bytes_per_second) {
  return std::make_unique<CpuTransfer>(bytes_per_second);
}

}  // namespace ebbtide::runtime

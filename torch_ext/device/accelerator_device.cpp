// Written on c10's device-generic interfaces and runtime::Driver: nothing here knows of CUDA.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "runtime/support/hash.h"
#include "torch_ext/device/absent_storage.h"
#include "torch_ext/device/allocator_rules.h"
#include "torch_ext/device/allocator_watch.h"
#include "torch_ext/device/cache_flusher.h"
#include "torch_ext/device/convolution_runner.h"
#include "torch_ext/device/drivers.h"
#include "torch_ext/device/op_forecast.h"
#include "torch_ext/device/storage_buffer.h"
#include "torch_ext/ops/op_traits.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

// For fragmentation, and for what libraries allocate outside torch's allocator.
constexpr std::int64_t kSmallestMarginBytes = std::int64_t{512} << 20;
constexpr std::int64_t kMarginsPerDevice = 16;
// Only the online policy uses these, and only to compare one op with another and with a copy.
constexpr double kGuessedBytesPerSecond = 300e9;
constexpr double kGuessedHeavySlowdown = 10;

bool is_being_captured(c10::Device device) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const runtime::Driver* driver = find_driver(device.type());
  return driver != nullptr ? driver->is_capturing(stream.native_handle())
                           : is_known_to_capture(stream);
}

bool is_convolution(const OpTraits& traits) {
  return traits.workspace == WorkspaceClass::kConvolution;
}

class AcceleratorDevice final : public ManagedDevice {
 public:
  explicit AcceleratorDevice(c10::Device device)
      : ManagedDevice(device),
        allocator_(c10::getDeviceAllocator(device.type())),
        driver_(find_driver(device.type())),
        streams_(device.type()),
        home_(streams_.getStream(device)),
        card_bytes_(unreserved_bytes(device) + stats().reserved_bytes[0].current),
        flusher_(device, card_bytes_),
        forecast_(device) {}

  [[nodiscard]] int count() const override { return streams_.deviceCount(); }

  std::int64_t total_bytes() override {
    return static_cast<std::int64_t>(allocator_->getMemoryInfo(torch_device().index()).second);
  }

  std::int64_t spare_bytes() override {
    return card_bytes_ - card_bytes_ / kMarginsPerDevice - allocated_bytes();
  }

  /// Steps aim below the margin, but one that cannot do without it is not refused.
  std::int64_t default_budget_bytes() override {
    const std::int64_t margin_bytes =
        std::max(kSmallestMarginBytes, card_bytes_ / kMarginsPerDevice);
    margin_level_bytes_ = card_bytes_ - std::min(margin_bytes, card_bytes_ / 4);
    return card_bytes_;
  }

  std::unique_ptr<runtime::TransferBackend> make_transfer(std::optional<double> bytes_per_second,
                                                          const runtime::Warn& warn) override {
    std::string reason =
        "it needs an NVIDIA card, a torch that loads libcudart.so, and a build with EBBTIDE_CUDA";
    try {
      if (driver_ != nullptr) {
        return driver_->make_transfer(torch_device().index(), bytes_per_second, warn);
      }
    } catch (const std::runtime_error& error) {
      reason = error.what();
    }
    warn("offload is off: " + reason + ". Pass host_budget=0 to silence this.");
    return nullptr;
  }

  void begin_step(runtime::TransferBackend* transfer) override {
    home_ = current_stream();
    if (transfer != nullptr) transfer->set_compute_stream(home_.native_handle());
    checked_reserved_bytes_ = 0;
    rounding_ = block_rounding();
    const AllocatorWatch::Stats now = stats();
    watch_.begin_step(now);
    known_peak_bytes_ = now.allocated_bytes[0].peak;
  }

  void end_step(std::int64_t peak_bytes) override {
    const AllocatorWatch::Stats now = stats();
    watch_.end_step(now, peak_bytes, std::exchange(step_key_, 0));
    watch_.begin_step(now);
    flusher_.end_step();
  }

  std::int64_t allocated_bytes() override { return stats().allocated_bytes[0].current; }
  [[nodiscard]] runtime::Headroom headroom() const override {
    return {std::min(watch_.ceiling_bytes(), margin_level_bytes_), rounding_.op_bytes,
            rounding_.share};
  }
  /// The allocator's total has it already.
  std::int64_t charge(const c10::Storage& /*storage*/) override { return 0; }

  [[nodiscard]] const runtime::Driver* driver() const override { return driver_; }
  [[nodiscard]] std::optional<c10::Stream> home_stream() const override { return home_; }
  [[nodiscard]] bool is_on_home_stream() const override { return current_stream() == home_; }

  void follow_home_stream() override {
    if (is_on_home_stream()) return;
    c10::Event caught_up(torch_device().type());
    caught_up.record(home_);
    caught_up.block(current_stream());
  }

  void hand_over(const c10::Storage& storage) override {
    if (is_on_home_stream()) return;
    follow_home_stream();
    record_use(storage, current_stream());
  }

  void synchronize() override { streams_.synchronizeDevice(torch_device().index()); }

  void take_in(const c10::Storage& storage) override { record_use(storage, home_); }

  std::uint64_t fingerprint(runtime::Buffer& buffer) override {
    return fingerprint_region(buffer, {.run_bytes = buffer.bytes()});
  }

  /// Covers all from the region's first byte to its last. It sums 64-bit words in a prime number of
  /// columns, so that moved words are noticed too.
  std::uint64_t fingerprint_region(runtime::Buffer& buffer,
                                   const runtime::Region& region) override {
    constexpr std::int64_t kColumns = 61;
    const c10::Storage storage = storage_of(buffer);
    if (!storage) return 0;
    const std::int64_t first_word = region.offset_bytes / 8;
    const runtime::OutsideCaptures outside_captures(driver_);
    const c10::StreamGuard stream(home_);
    const BareDispatch bare;
    std::uint64_t hash = 0;
    const auto fold = [&](const at::Tensor& on_device) {
      const at::Tensor numbers = on_device.cpu().to(c10::kLong);
      for (const std::int64_t number :
           std::span(numbers.const_data_ptr<std::int64_t>(), numbers.numel())) {
        hash = runtime::mix(hash, number);
      }
    };
    const at::Tensor words =
        TensorView::flat(storage, c10::kLong).slice(0, first_word, region.end_bytes() / 8);
    const std::int64_t rows = words.numel() / kColumns;
    if (rows > 0) {
      const at::Tensor table = words.narrow(0, 0, rows * kColumns).view({rows, kColumns});
      try {
        fold(with_retries([&] { return table.sum(0); }));
      } catch (const c10::OutOfMemoryError&) {
        // The runtime may be evicting already. Sums of integers are the same on any device.
        fold(table.cpu().sum(0));
      }
    }
    const at::Tensor rest = TensorView::flat(storage, c10::kByte)
                                .slice(0, 8 * (first_word + rows * kColumns), region.end_bytes());
    if (rest.numel() > 0) fold(rest);
    return hash;
  }

  void note_op(std::uint64_t size_key) override { step_key_ = runtime::mix(step_key_, size_key); }

  OpExpectation expect_op(const OpSite& site) override {
    OpExpectation expectation = forecast_.expect(site, rounding_.share);
    stated_bytes_.reset();
    if (site.stated != nullptr) {
      const std::int64_t bytes = site.stated->output_bytes + site.stated->workspace_bytes;
      stated_bytes_ =
          bytes + static_cast<std::int64_t>(rounding_.share * static_cast<double>(bytes));
      expectation = {*stated_bytes_, bytes};
    }
    is_heavy_ = site.traits.is_heavy;
    running_.reset();
    if (site.wants_time) running_.emplace(torch_device().type());
    return expectation;
  }

  void start_op(planner::OpId op) override {
    const AllocatorWatch::Stats now = stats();
    before_op_ = now.allocated_bytes[0];
    if (now.reserved_bytes[0].current > checked_reserved_bytes_) {
      stop_spilling();
      before_op_ = stats().allocated_bytes[0];
    }
    if (!running_) return;
    running_->op = op;
    running_->start.record(home_);
  }

  OpMeasurement finish_op(std::int64_t output_bytes) override {
    if (running_) {
      running_->end.record(home_);
      timed_.push_back(std::move(*running_));
      running_.reset();
    }
    const c10::CachingAllocator::Stat after_op = stats().allocated_bytes[0];
    std::int64_t rise_bytes = forecast_.learn(before_op_, after_op, output_bytes);
    // Short of a new peak, the allocator's counts say little of an op that frees as it goes.
    if (stated_bytes_ && after_op.peak == before_op_.peak) {
      rise_bytes = std::min(rise_bytes, *stated_bytes_);
    }
    flusher_.note_op(before_op_.current, rise_bytes);
    const double seconds =
        static_cast<double>(forecast_.input_bytes() + rise_bytes) / kGuessedBytesPerSecond;
    return {seconds * (is_heavy_ ? kGuessedHeavySlowdown : 1), rise_bytes,
            before_op_.current + rise_bytes};
  }

  runtime::ReadTimes take_times() override {
    auto timed = std::make_shared<std::vector<TimedOp>>(std::exchange(timed_, {}));
    return [timed = std::move(timed), driver = driver_, device = torch_device()](
               std::span<double> op_seconds, bool may_wait) {
      if (timed->empty()) return true;
      // A step may end at the first op of an unrelated capture. With no driver, the estimates stay.
      if (driver == nullptr && is_being_captured(device)) return may_wait;
      const runtime::OutsideCaptures outside_captures(driver);
      if (!may_wait && !timed->back().end.query()) return false;
      if (may_wait) timed->back().end.synchronize();
      for (const TimedOp& each : *timed) {
        op_seconds[each.op] = std::max(each.start.elapsedTime(each.end), 0.0) / 1e3;
      }
      return true;
    };
  }

  std::int64_t take_unseen_peak_bytes() override {
    const c10::CachingAllocator::Stat now = stats().allocated_bytes[0];
    return now.peak > std::exchange(known_peak_bytes_, now.peak) ? now.peak : now.current;
  }

  void before_allocating() override { flusher_.before_allocating(); }

  void run_with_retries(const OpTraits& traits, std::int64_t likely_bytes,
                        c10::function_ref<void()> kernel) override {
    is_convolution(traits) ? convolutions_.run(likely_bytes, kernel) : with_retries(kernel);
  }

  void replay_with_retries(const OpTraits& traits, std::int64_t likely_bytes,
                           c10::function_ref<void()> kernel) override {
    is_convolution(traits) ? convolutions_.replay(likely_bytes, kernel) : with_retries(kernel);
  }

  std::int64_t replay_start_up_bytes(const OpTraits& traits) override {
    return forecast_.replay_start_up_bytes(traits);
  }

  [[nodiscard]] bool trusts_replay_of(const OpTraits& traits) const override {
    return !is_convolution(traits) || !convolutions_.has_lacked_workspace();
  }

 private:
  struct TimedOp {
    explicit TimedOp(c10::DeviceType type)
        : start(type, timing_flag<c10::EventFlag>()), end(type, timing_flag<c10::EventFlag>()) {}

    planner::OpId op = 0;
    c10::Event start;
    c10::Event end;
  };

  AllocatorWatch::Stats stats() { return allocator_->getDeviceStats(torch_device().index()); }
  [[nodiscard]] c10::Stream current_stream() const { return streams_.getStream(torch_device()); }

  void record_use(const c10::Storage& storage, c10::Stream stream) {
    // Not every allocator tolerates memory that is not its own.
    if (storage.allocator() == allocator_ && !is_at_home(storage))
      allocator_->recordStream(storage.data_ptr(), stream);
  }

  bool is_spilling() {
    const auto [free_bytes, total_bytes] = allocator_->getMemoryInfo(torch_device().index());
    checked_reserved_bytes_ = stats().reserved_bytes[0].current;
    return free_bytes == 0 || checked_reserved_bytes_ + free_bytes > total_bytes;
  }

  /// Some drivers take host memory when the card is full, and so the allocator never flushes its
  /// cache and never refuses. Steps then crawl. This does both in its place.
  void stop_spilling() {
    for (int attempt = 0; is_spilling(); ++attempt) {
      if (attempt > 0 && !relieve_for(attempt - 1)) return;
      watch_.note_own_flush(attempt == 0);
      allocator_->emptyCache();
    }
  }

  c10::DeviceAllocator* allocator_;
  const runtime::Driver* driver_;
  c10::impl::VirtualGuardImpl streams_;
  c10::Stream home_;
  /// All that the allocator could reserve when the first step began.
  std::int64_t card_bytes_;
  CacheFlusher flusher_;
  BlockRounding rounding_ = block_rounding();
  std::int64_t margin_level_bytes_ = std::numeric_limits<std::int64_t>::max();
  OpForecast forecast_;
  AllocatorWatch watch_;
  std::uint64_t step_key_ = 0;
  std::int64_t known_peak_bytes_ = 0;
  std::int64_t checked_reserved_bytes_ = 0;
  std::vector<TimedOp> timed_;
  ConvolutionRunner convolutions_{*this};

  // The running op.
  c10::CachingAllocator::Stat before_op_;
  std::optional<TimedOp> running_;
  std::optional<std::int64_t> stated_bytes_;
  bool is_heavy_ = false;
};

}  // namespace

void refuse_graph_capture(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return;
  TORCH_CHECK(!is_being_captured(device),
              "ebbtide: a step cannot be captured into a CUDA graph, because Ebbtide decides on "
              "the host what to evict while the step runs. Unwrap the model to capture it, or "
              "compile it without mode=\"reduce-overhead\".");
}

std::unique_ptr<ManagedDevice> make_accelerator_device(c10::Device device) {
  refuse_uncounted_allocator(device);
  return std::make_unique<AcceleratorDevice>(device);
}

}  // namespace ebbtide::torch_ext

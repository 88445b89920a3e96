#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "planner/step.h"
#include "runtime/record/warm_times.h"
#include "runtime/transfer/driver.h"
#include "runtime/values/device.h"
#include "runtime/values/op_call.h"
#include "torch_ext/device/storage_buffer.h"

namespace c10 {
class OperatorHandle;
}  // namespace c10

namespace ebbtide::torch_ext {

struct Account;
struct OpTraits;

/// What one of Ebbtide's own ops will take and do, which its arguments do not show.
struct StatedCosts {
  std::int64_t output_bytes = 0;
  std::int64_t workspace_bytes = 0;
  planner::Work work;
  /// Tells it from other calls of the same op.
  std::uint64_t key = 0;
  /// For errors.
  std::string activity;
};

/// An op of the program, as the device sees it.
struct OpSite {
  const c10::OperatorHandle& op;
  const OpTraits& traits;
  c10::ArrayRef<c10::IValue> arguments;
  /// As in runtime::OpCall.
  std::optional<std::int64_t> planned_bytes;
  bool wants_time = false;
  const StatedCosts* stated = nullptr;
};

using runtime::OpExpectation;
using runtime::OpMeasurement;

/// The device under a budget: the CPU, an accelerator, or the meta device standing in for either.
class ManagedDevice : public runtime::Device {
 public:
  /// Frees about this much after the device has really run out; false if nothing can go.
  using Relieve = std::function<bool(std::int64_t bytes)>;

  explicit ManagedDevice(c10::Device device) : device_(device) {}

  [[nodiscard]] c10::Device torch_device() const { return device_; }
  [[nodiscard]] bool is_accelerator() const { return !device_.is_cpu() && !device_.is_meta(); }
  /// The kind of device whose kernels it runs, or stands in for.
  [[nodiscard]] virtual planner::DeviceKind kind() const {
    return device_.is_cpu() ? planner::DeviceKind::kCpu : planner::DeviceKind::kCuda;
  }
  void set_relieve(Relieve relieve) { relieve_ = std::move(relieve); }

  /// What is allocated, and what has been set apart beside that.
  std::int64_t used_bytes() final { return allocated_bytes() + reserved_bytes_; }
  virtual std::int64_t allocated_bytes() = 0;
  void set_reserved_bytes(std::int64_t bytes) { reserved_bytes_ = bytes; }

  /// How many devices of this type the host has.
  [[nodiscard]] virtual int count() const { return 1; }
  virtual std::int64_t total_bytes() = 0;
  /// What an accelerator could still allocate, with a margin for the work that follows.
  virtual std::int64_t spare_bytes() { return 0; }
  /// Called only if the user names no budget. headroom() may keep a margin below it from then on.
  virtual std::int64_t default_budget_bytes() = 0;
  /// Returns null, after a warning, if this device cannot offload.
  virtual std::unique_ptr<runtime::TransferBackend> make_transfer(
      std::optional<double> bytes_per_second, const runtime::Warn& warn) = 0;

  /// Starts counting afresh, and takes the current stream as the step's own.
  virtual void begin_step(runtime::TransferBackend* transfer) = 0;
  virtual void end_step(std::int64_t /*peak_bytes*/) {}
  /// Counts a storage that the step did not allocate. Returns the bytes that this added.
  virtual std::int64_t charge(const c10::Storage& storage) = 0;

  /// Where the CPU allocator books what it allocates for the step; null on an accelerator.
  [[nodiscard]] virtual std::shared_ptr<Account> account() const { return nullptr; }

  [[nodiscard]] virtual const runtime::Driver* driver() const { return nullptr; }

  /// The step's own stream, on which all replays run; nothing for a device without streams.
  [[nodiscard]] virtual std::optional<c10::Stream> home_stream() const { return std::nullopt; }
  [[nodiscard]] virtual bool is_on_home_stream() const { return true; }
  /// Orders the current stream after all that the step's own has been given.
  virtual void follow_home_stream() {}
  /// The storage may belong to another stream, which reuses it as soon as it is freed. The runtime
  /// frees it at other times than the program would, so the program's own ordering is not enough.
  virtual void take_in(const c10::Storage& /*storage*/) {}
  /// Makes a storage that was just rebuilt safe to use on the current stream.
  virtual void hand_over(const c10::Storage& /*storage*/) {}

  /// Waits for the work of every stream.
  virtual void synchronize() {}

  /// Called before each op of a step. `size_key` is equal for the same op on the same sizes.
  virtual void note_op(std::uint64_t /*size_key*/) {}
  /// Called once before each op that no plan vouches for.
  virtual OpExpectation expect_op(const OpSite& site) = 0;
  /// These two measure such an op. The first is called again for each attempt at it.
  virtual void start_op(planner::OpId op) = 0;
  virtual OpMeasurement finish_op(std::int64_t output_bytes) = 0;
  /// Called once, at the end of each step.
  virtual runtime::ReadTimes take_times() {
    return [](std::span<double>, bool) { return true; };
  }
  /// The most in use since the last call, as far as the engine has not seen it.
  virtual std::int64_t take_unseen_peak_bytes() { return 0; }

  /// A buffer for a tensor's storage, which is not held, or for a storage, which is.
  template <typename... Source>
  runtime::BufferPtr buffer_of(Source&&... source) {
    return buffers_.make(std::forward<Source>(source)...);
  }
  runtime::BufferPtr allocate(std::int64_t bytes) final;
  runtime::BufferPtr clone(runtime::Buffer& source) final;

  /// Evicts until the allocator has one free block of this size, if that can be had.
  /// Returns whether it can.
  bool try_to_cache(std::int64_t bytes);

  /// Runs `work`, and again after evicting for as long as the device is really out of memory.
  template <typename Work>
  auto with_retries(const Work& work) {
    for (int attempt = 0;; ++attempt) {
      before_allocating();
      try {
        return work();
      } catch (const c10::OutOfMemoryError&) {
        if (!relieve_for(attempt)) throw;
      }
    }
  }

  /// with_retries for the kernel of an op of the program, and for that of a replay. They also keep
  /// the kernel from changing its algorithm, and so its bits, for want of memory.
  virtual void run_with_retries(const OpTraits& /*traits*/, std::int64_t /*likely_bytes*/,
                                c10::function_ref<void()> kernel) {
    with_retries(kernel);
  }
  virtual void replay_with_retries(const OpTraits& /*traits*/, std::int64_t /*likely_bytes*/,
                                   c10::function_ref<void()> kernel) {
    with_retries(kernel);
  }
  /// As in runtime::Kernel.
  virtual std::int64_t replay_start_up_bytes(const OpTraits& /*traits*/) { return 0; }
  /// Asked after an op's first run. False if the device has given reason to expect other bits.
  [[nodiscard]] virtual bool trusts_replay_of(const OpTraits& /*traits*/) const { return true; }

  /// Comes before each attempt at work that allocates, and after the evictions for it.
  virtual void before_allocating() {}
  /// Frees more with each attempt. False if nothing can go.
  bool relieve_for(int attempt);

 private:
  c10::Device device_;
  Relieve relieve_;
  std::int64_t reserved_bytes_ = 0;
  runtime::Pool<StorageBuffer> buffers_;
};

/// Throws c10::Error if the device's current stream is being captured into a graph.
void refuse_graph_capture(c10::Device device);

/// `whole` gets what its steps count, and what their threads allocate between them.
std::unique_ptr<ManagedDevice> make_cpu_device(std::shared_ptr<Account> whole);
std::unique_ptr<ManagedDevice> make_accelerator_device(c10::Device device);

}  // namespace ebbtide::torch_ext

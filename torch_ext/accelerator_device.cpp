// Written on c10's device-generic interfaces. Only make_transfer knows of CUDA.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/hash.h"
#include "torch_ext/managed_device.h"
#include "torch_ext/op_traits.h"
#include "torch_ext/storage_buffer.h"
#include "torch_ext/torch_internals.h"

#ifdef EBBTIDE_HAS_CUDA
#include "cuda/cuda_transfer.h"
#endif

namespace ebbtide::torch_ext {
namespace {

// For fragmentation, and for what libraries allocate outside torch's allocator.
constexpr std::int64_t kSmallestMarginBytes = std::int64_t{512} << 20;
constexpr std::int64_t kMarginsPerDevice = 16;
constexpr std::size_t kMostKnownOps = 1 << 16;
// Only the online policy uses these, and only to compare one op with another and with a copy.
constexpr double kGuessedBytesPerSecond = 300e9;
constexpr double kGuessedHeavySlowdown = 10;

std::int64_t element_bytes(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor)) return 0;
  return std::min<std::int64_t>(tensor.numel() * tensor.element_size(),
                                static_cast<std::int64_t>(tensor.storage().nbytes()));
}

c10::IValue on_meta(const c10::IValue& argument) {
  if (argument.isDevice()) return c10::Device(c10::kMeta);
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return argument;
    return tensor.new_empty_strided(tensor.sizes(), tensor.strides(),
                                    tensor.options().device(c10::kMeta));
  }
  if (!argument.isTensorList() && !argument.isOptionalTensorList()) return argument;
  c10::impl::GenericList list = argument.toList().copy();
  for (std::size_t index = 0; index < list.size(); ++index)
    list.set(index, on_meta(list.get(index)));
  return list;
}

/// The size of the op's new outputs, where a run on shapes alone can tell.
std::optional<std::int64_t> output_bytes_from_shapes(const OpSite& site) {
  if (!site.traits.name.starts_with("aten::")) return std::nullopt;
  if (!site.traits.written.empty()) return 0;
  try {
    const BareDispatch bare;
    torch::jit::Stack stack;
    for (const c10::IValue& argument : site.arguments) stack.push_back(on_meta(argument));
    site.op.callBoxed(stack);
    std::int64_t bytes = 0;
    for (const c10::IValue& result : stack) {
      for_each_tensor(result, [&](const at::Tensor& tensor, int) {
        if (tensor.defined()) bytes += tensor.numel() * tensor.element_size();
      });
    }
    return bytes;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

class AcceleratorDevice final : public ManagedDevice {
 public:
  explicit AcceleratorDevice(c10::Device device)
      : ManagedDevice(device),
        allocator_(c10::getDeviceAllocator(device.type())),
        streams_(device.type()),
        home_(streams_.getStream(device)) {}

  std::int64_t total_bytes() override {
    return static_cast<std::int64_t>(allocator_->getMemoryInfo(torch_device().index()).second);
  }

  std::int64_t default_budget_bytes() override {
    const auto index = torch_device().index();
    const std::int64_t ours_bytes =
        static_cast<std::int64_t>(allocator_->getMemoryInfo(index).first) +
        allocator_->getDeviceStats(index).reserved_bytes[0].current;
    const std::int64_t margin_bytes =
        std::max(kSmallestMarginBytes, ours_bytes / kMarginsPerDevice);
    return ours_bytes - std::min(margin_bytes, ours_bytes / 4);
  }

  std::unique_ptr<runtime::TransferBackend> make_transfer([[maybe_unused]] const Settings& settings,
                                                          const runtime::Warn& warn) override {
    std::string reason = "it needs a CUDA device, and a build that found the CUDA Toolkit";
#ifdef EBBTIDE_HAS_CUDA
    try {
      if (torch_device().is_cuda()) {
        return cuda::make_cuda_transfer(torch_device().index(), settings.link_bytes_per_second,
                                        warn);
      }
    } catch (const std::runtime_error& error) {
      reason = error.what();
    }
#endif
    warn("offload is off: " + reason + ". Pass host_budget=0 to silence this.");
    return nullptr;
  }

  void begin_step(runtime::TransferBackend* transfer) override {
    home_ = streams_.getStream(torch_device());
    if (transfer != nullptr) transfer->set_compute_stream(home_.native_handle());
    timed_count_ = 0;
  }

  std::int64_t used_bytes() override {
    return allocated().current;
  }
  /// The allocator's total has it already.
  std::int64_t charge(const c10::Storage& /*storage*/) override {
    return 0;
  }

  [[nodiscard]] std::optional<c10::Stream> home_stream() const override {
    return home_;
  }
  [[nodiscard]] bool is_on_home_stream() const override {
    return streams_.getStream(torch_device()) == home_;
  }

  void hand_over(const c10::Storage& storage) override {
    const c10::Stream current = streams_.getStream(torch_device());
    if (current == home_) return;
    c10::Event rebuilt(torch_device().type());
    rebuilt.record(home_);
    rebuilt.block(current);
    allocator_->recordStream(storage.data_ptr(), current);
  }

  /// Sums 64-bit words in a prime number of columns, so that moved words are noticed too.
  std::uint64_t fingerprint(runtime::Buffer& buffer) override {
    constexpr std::int64_t kColumns = 61;
    const c10::Storage storage = storage_of(buffer);
    if (!storage) return 0;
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
    const at::Tensor words = TensorView::flat(storage, c10::kLong);
    const std::int64_t rows = words.numel() / kColumns;
    if (rows > 0) {
      fold(with_retries([&] {
        return words.narrow(0, 0, rows * kColumns).view({rows, kColumns}).sum(0);
      }));
    }
    const at::Tensor rest = TensorView::flat(storage, c10::kByte).slice(0, rows * kColumns * 8);
    if (rest.numel() > 0) fold(rest);
    return hash;
  }

  OpExpectation expect_op(const OpSite& site) override {
    op_key_ = site.traits.hash;
    input_bytes_ = 0;
    for (const c10::IValue& argument : site.arguments) {
      if (argument.isInt()) op_key_ = runtime::mix(op_key_, argument.toInt());
      if (argument.isIntList()) {
        for (const c10::IValue& size : argument.toListRef())
          op_key_ = runtime::mix(op_key_, size.toInt());
      }
      for_each_tensor(argument, [&](const at::Tensor& tensor, int) {
        input_bytes_ += element_bytes(tensor);
        if (element_bytes(tensor) == 0) return;
        op_key_ = runtime::mix(op_key_, tensor.element_size() + (tensor.is_contiguous() ? 32 : 0));
        for (const std::int64_t size : tensor.sizes()) op_key_ = runtime::mix(op_key_, size);
      });
    }
    is_heavy_ = site.traits.is_heavy;
    is_timed_ = !site.is_planned;
    if (const auto known = known_ops_.find(op_key_); known != known_ops_.end()) {
      // A size that depends on the data is certain of nothing.
      const bool is_dynamic = site.op.hasTag(at::Tag::dynamic_output_shape);
      return {known->second.likely_bytes, is_dynamic ? 0 : known->second.certain_bytes};
    }
    if (site.is_planned) return {};
    // Workspace comes unannounced: allow for a copy of the inputs, or of the outputs.
    const std::optional<std::int64_t> certain_bytes = output_bytes_from_shapes(site);
    const std::int64_t output_bytes = certain_bytes.value_or(input_bytes_);
    return {output_bytes + (site.traits.is_pointwise ? 0 : std::max(input_bytes_, output_bytes)),
            certain_bytes.value_or(0)};
  }

  void start_op(planner::OpId op) override {
    before_op_ = allocated();
    if (!is_timed_) return;
    if (timed_count_ == timed_.size()) timed_.emplace_back(torch_device().type());
    timed_[timed_count_].op = op;
    timed_[timed_count_].start.record(streams_.getStream(torch_device()));
  }

  OpMeasurement finish_op() override {
    if (is_timed_) timed_[timed_count_++].end.record(streams_.getStream(torch_device()));
    // Resetting the allocator's peak would spoil it for the user, so the rise is bounded instead:
    // by all that the op allocated, and by the peak so far. It is exact when the op sets a peak.
    const c10::CachingAllocator::Stat after = allocated();
    const std::int64_t rise_bytes = std::max<std::int64_t>(
        std::min(after.allocated - before_op_.allocated, after.peak - before_op_.current), 0);
    if (known_ops_.size() >= kMostKnownOps) known_ops_.clear();
    known_ops_[op_key_] = {rise_bytes, after.peak > before_op_.peak ? rise_bytes : 0};
    const double seconds = static_cast<double>(input_bytes_ + rise_bytes) / kGuessedBytesPerSecond;
    return {seconds * (is_heavy_ ? kGuessedHeavySlowdown : 1), rise_bytes,
            before_op_.current + rise_bytes};
  }

  void complete_times(planner::Graph& graph) override {
    for (const TimedOp& timed : std::span(timed_).first(timed_count_)) {
      timed.end.synchronize();
      graph.ops[timed.op].seconds = std::max(timed.start.elapsedTime(timed.end), 0.0) / 1e3;
    }
  }

  std::int64_t take_unseen_peak_bytes() override {
    const c10::CachingAllocator::Stat now = allocated();
    return now.peak > std::exchange(known_peak_bytes_, now.peak) ? now.peak : now.current;
  }

 private:
  struct TimedOp {
    explicit TimedOp(c10::DeviceType type)
        : start(type, timing_flag<c10::EventFlag>()), end(type, timing_flag<c10::EventFlag>()) {}

    planner::OpId op = 0;
    c10::Event start;
    c10::Event end;
  };

  c10::CachingAllocator::Stat allocated() {
    return allocator_->getDeviceStats(torch_device().index()).allocated_bytes[0];
  }

  c10::DeviceAllocator* allocator_;
  c10::impl::VirtualGuardImpl streams_;
  c10::Stream home_;
  std::int64_t known_peak_bytes_ = 0;
  /// By op and shapes.
  std::unordered_map<std::uint64_t, OpExpectation> known_ops_;
  /// The first `timed_count_` belong to this step; the rest are spare.
  std::vector<TimedOp> timed_;
  std::size_t timed_count_ = 0;

  // The running op.
  std::uint64_t op_key_ = 0;
  std::int64_t input_bytes_ = 0;
  c10::CachingAllocator::Stat before_op_;
  bool is_heavy_ = false;
  bool is_timed_ = false;
};

}  // namespace

std::unique_ptr<ManagedDevice> make_accelerator_device(c10::Device device) {
  return std::make_unique<AcceleratorDevice>(device);
}

}  // namespace ebbtide::torch_ext

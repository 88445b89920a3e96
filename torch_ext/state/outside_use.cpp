#include "torch_ext/state/outside_use.h"

#include <ATen/core/function_schema.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <chrono>
#include <unordered_map>
#include <utility>

#include "torch_ext/device/storage_buffer.h"
#include "torch_ext/ops/op_traits.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/storage_guards.h"

namespace ebbtide::torch_ext {
namespace {

struct Claims {
  std::mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<OutsideUse>> by_identity;
  std::atomic<bool> is_empty = true;
};

/// Never destroyed, and made anew in a forked child, which moves none of its parent's state.
Claims& claims() {
  static Claims* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Claims; });
    return new Claims;
  }();
  return *instance;
}

std::shared_ptr<OutsideUse> find_claim(const void* identity) {
  if (claims().is_empty) return nullptr;
  const std::lock_guard lock(claims().mutex);
  const auto found = claims().by_identity.find(identity);
  return found == claims().by_identity.end() ? nullptr : found->second;
}

std::shared_ptr<OutsideUse> find_claim(const at::Tensor& tensor) {
  return tensor.defined() && is_plain(tensor) ? find_claim(identity_of(tensor)) : nullptr;
}

}  // namespace

class OutsideUse::RunningOp final : public at::ObserverContext {
 public:
  void add(std::shared_ptr<OutsideUse> use, bool is_written) {
    const std::lock_guard lock(use->mutex_);
    ++use->running_op_count_;
    Operand& operand = operands_.emplace_back(Operand{std::move(use), is_written});
    const std::optional<c10::Stream>& own = operand.use->stream_;
    if (!own) return;
    const c10::Stream current =
        c10::impl::VirtualGuardImpl(own->device_type()).getStream(own->device());
    if (current == *own) return;
    // The copy that brought it to where it now points may still be under way.
    operand.is_unordered = true;
    c10::Event moved(own->device_type());
    moved.record(*own);
    moved.block(current);
  }

  ~RunningOp() override {
    for (const auto& [use, is_written, is_unordered] : operands_) {
      const std::lock_guard lock(use->mutex_);
      use->news_.is_written |= is_written;
      use->news_.is_unordered |= is_unordered;
      if (--use->running_op_count_ == 0) use->op_ended_.notify_all();
    }
  }

 private:
  struct Operand {
    std::shared_ptr<OutsideUse> use;
    bool is_written = false;
    bool is_unordered = false;
  };

  c10::SmallVector<Operand, 2> operands_;
};

std::shared_ptr<OutsideUse> OutsideUse::claim(const void* identity,
                                              std::optional<c10::Stream> stream) {
  auto use = std::make_shared<OutsideUse>();
  use->stream_ = stream;
  const std::lock_guard lock(claims().mutex);
  claims().is_empty = false;
  return claims().by_identity[identity] = std::move(use);
}

bool OutsideUse::is_claimed(const void* identity) {
  return find_claim(identity) != nullptr;
}

void OutsideUse::unclaim(const void* identity) {
  const std::lock_guard lock(claims().mutex);
  claims().by_identity.erase(identity);
  claims().is_empty = claims().by_identity.empty();
}

void OutsideUse::note_pointer(const at::Tensor& tensor) {
  if (are_pointers_excused()) return;
  if (const std::shared_ptr<OutsideUse> use = find_claim(tensor)) {
    const std::lock_guard lock(use->mutex_);
    use->news_.is_pointer_taken = true;
  }
}

std::unique_ptr<at::ObserverContext> OutsideUse::begin_op(const at::RecordFunction& op) {
  std::unique_ptr<RunningOp> running;
  std::optional<c10::FunctionSchema> schema;
  for (std::size_t position = 0; position < op.inputs().size(); ++position) {
    for_each_tensor(op.inputs()[position], [&](const at::Tensor& tensor, int) {
      std::shared_ptr<OutsideUse> use = find_claim(tensor);
      if (!use) return;
      if (!running) {
        running = std::make_unique<RunningOp>();
        schema = op.operator_schema();
      }
      // A custom Function has no schema, and may write anything.
      running->add(std::move(use),
                   !schema || schema->is_mutable({c10::SchemaArgType::input, position}));
    });
  }
  return running;
}

OutsideUse::News OutsideUse::take_news() {
  const std::lock_guard lock(mutex_);
  return std::exchange(news_, {});
}

bool OutsideUse::move_if_unused(std::optional<c10::Stream> stream, c10::function_ref<void()> move) {
  const std::lock_guard lock(mutex_);
  if (running_op_count_ > 0 || !news_.is_empty()) return false;
  stream_ = stream;
  move();
  return true;
}

void OutsideUse::wait_for_ops() {
  if (const std::lock_guard lock(mutex_); running_op_count_ == 0) return;
  host_language().run_blocking([&] {
    std::unique_lock lock(mutex_);
    op_ended_.wait_for(lock, kLongestWaitForOp, [&] { return running_op_count_ == 0; });
  });
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/support/other_threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {
namespace {

/// Stands for one running op. Slots are reused and never freed, so the list needs no lock.
struct OpSlot {
  /// Odd while an op has the slot.
  std::atomic<std::uint64_t> turn = 1;
  OpSlot* next = nullptr;
};

std::atomic<OpSlot*> first_slot = nullptr;
std::atomic<std::uint64_t> other_op_count = 0;
/// Null outside any op. Ops that an op calls share its slot.
thread_local OpSlot* own_slot = nullptr;

OpSlot& claim_slot() {
  for (OpSlot* slot = first_slot; slot != nullptr; slot = slot->next) {
    std::uint64_t turn = slot->turn;
    if (turn % 2 == 0 && slot->turn.compare_exchange_strong(turn, turn + 1)) return *slot;
  }
  auto* slot = new OpSlot{.next = first_slot};
  while (!first_slot.compare_exchange_weak(slot->next, slot)) {
  }
  return *slot;
}

/// Torch destroys it when the op ends.
struct RunningOp final : at::ObserverContext {
  RunningOp() {
    own_slot = &slot;
    ++other_op_count;
  }
  ~RunningOp() override {
    own_slot = nullptr;
    ++slot.turn;
  }

  OpSlot& slot = claim_slot();
};

[[gnu::constructor]] void forget_slots_at_fork() {
  // The threads that were in ops do not exist in the child.
  pthread_atfork(nullptr, nullptr, [] { first_slot = nullptr; });
}

}  // namespace

std::unique_ptr<at::ObserverContext> OtherThreads::begin_op(const at::RecordFunction& /*op*/) {
  return own_slot != nullptr ? nullptr : std::make_unique<RunningOp>();
}

OtherThreads::OtherThreads() : known_op_count_(other_op_count) {}

bool OtherThreads::wait_for_running_ops() {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + kLongestWaitForOp;
  // What the caller has just written must be seen by any op that this does not wait for.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const OpSlot* slot = first_slot; slot != nullptr; slot = slot->next) {
    const std::uint64_t turn = slot->turn;
    if (turn % 2 == 0 || slot == own_slot) continue;
    host_language().run_blocking([&] {
      while (slot->turn == turn && Clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    });
    if (slot->turn == turn) return false;
  }
  return true;
}

bool OtherThreads::have_run_ops() {
  const std::uint64_t count = other_op_count;
  return std::exchange(known_op_count_, count) != count;
}

}  // namespace ebbtide::torch_ext

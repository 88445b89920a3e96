#include "torch_ext/device/refusal_trap.h"

#include <stdexcept>
#include <utility>

#include "torch_ext/support/allocator_access.h"

namespace ebbtide::torch_ext {
namespace {

thread_local RefusalTrap* innermost_trap = nullptr;

}  // namespace

bool RefusalTrap::install(c10::DeviceType type) {
  return allocator_access().observe_refusals(type, &before_refusal);
}

RefusalTrap::RefusalTrap(bool is_armed)
    : outer_(std::exchange(innermost_trap, this)), is_armed_(is_armed) {}

RefusalTrap::~RefusalTrap() {
  innermost_trap = outer_;
}

void RefusalTrap::before_refusal(std::int64_t wanted_bytes, std::int64_t limit_bytes) {
  RefusalTrap* trap = innermost_trap;
  if (trap == nullptr || wanted_bytes > limit_bytes) return;
  trap->has_seen_refusal_ = true;
  if (trap->is_armed_) throw std::runtime_error("ebbtide: this op must wait for room");
}

}  // namespace ebbtide::torch_ext

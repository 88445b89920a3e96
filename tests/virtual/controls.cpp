// What tests/virtual/virtual_device.py calls, through ctypes.
#include <utility>

#include "cuda/driver.h"
#include "tests/virtual/torch_device.h"
#include "torch_ext/device/drivers.h"

namespace ebbtide::virtual_device {
namespace {

const std::map<std::string, double Behaviour::*>& numbers() {
  static const std::map<std::string, double Behaviour::*> by_name{
      {"capacity_bytes", &Behaviour::capacity_bytes},
      {"mebibyte_bytes", &Behaviour::mebibyte_bytes},
      {"pin_limit_bytes", &Behaviour::pin_limit_bytes},
      {"link_bytes_per_second", &Behaviour::link_bytes_per_second},
      {"copy_engines", &Behaviour::copy_engines},
      {"convolution_workspace_bytes", &Behaviour::convolution_workspace_bytes},
      {"fallback_workspace_bytes", &Behaviour::fallback_workspace_bytes},
      {"allocations_before_failure", &Behaviour::allocations_before_failure},
      {"uneven_sum_width", &Behaviour::uneven_sum_width},
      {"calls_before_failure", &Behaviour::calls_before_failure}};
  return by_name;
}

const std::map<std::string, bool Behaviour::*>& switches() {
  static const std::map<std::string, bool Behaviour::*> by_name{
      {"runs_copies_late", &Behaviour::runs_copies_late},
      {"host_runs_ahead", &Behaviour::host_runs_ahead},
      {"keeps_timeline", &Behaviour::keeps_timeline},
      {"corrupts_copies", &Behaviour::corrupts_copies},
      {"spills", &Behaviour::spills}};
  return by_name;
}

const std::map<std::string, std::string Behaviour::*>& texts() {
  static const std::map<std::string, std::string Behaviour::*> by_name{
      {"omitted_waits", &Behaviour::omitted_waits},
      {"failing_call", &Behaviour::failing_call},
      {"op_without_memory", &Behaviour::op_without_memory},
      {"unrepeatable_op", &Behaviour::unrepeatable_op}};
  return by_name;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void virtual_install() {
  register_streams();
  register_allocator();
  register_generators();
  register_kernels();
  register_rnn();
  torch_ext::register_driver(kType, cuda::driver());
}

void virtual_observe_refusals(RefusalObserver observer) {
  const auto lock = lock_machine();
  refusal_observer() = observer;
}

void virtual_reset() {
  const auto lock = lock_machine();
  Machine::get().forget_order();
  Machine::get().behaviour = {};
  Machine::get().counts.clear();
  forget_engines();
}

/// Returns false if there is no such name.
bool virtual_set(const char* name, double number, const char* text) {
  const auto lock = lock_machine();
  Behaviour& behaviour = Machine::get().behaviour;
  const std::string key = name;
  if (numbers().contains(key)) {
    behaviour.*numbers().at(key) = number;
  } else if (switches().contains(key)) {
    behaviour.*switches().at(key) = number != 0;
  } else if (texts().contains(key)) {
    behaviour.*texts().at(key) = text;
  } else if (key == "is_capturing") {
    current_stream(current_device()).is_capturing = number != 0;
  } else if (key.starts_with("aten::")) {
    behaviour.seconds_by_op[key] = number;
  } else {
    return false;
  }
  return true;
}

double virtual_count(const char* name) {
  const auto lock = lock_machine();
  return Machine::get().counts[name];
}

/// One a line. The text lasts until the next call.
const char* virtual_take_faults() {
  const auto lock = lock_machine();
  static std::string text;
  text.clear();
  for (const std::string& fault : std::exchange(Machine::get().faults, {})) text += fault + "\n";
  return text.c_str();
}

/// The text lasts until the next call.
const char* virtual_take_timeline() {
  const auto lock = lock_machine();
  static std::string text;
  text = std::exchange(Machine::get().timeline, {});
  return text.c_str();
}

/// `state` is the seed and the offset.
void virtual_get_generator(int device, std::uint64_t* state) {
  state[0] = default_generator(device).current_seed();
  state[1] = default_generator(device).get_offset();
}

void virtual_set_generator(int device, const std::uint64_t* state) {
  at::Generator generator = default_generator(device);
  generator.set_current_seed(state[0]);
  generator.set_offset(state[1]);
}
}
#pragma GCC visibility pop

}  // namespace ebbtide::virtual_device

#include "torch_ext/step/session_setup.h"

#include "planner/report/plan_line.h"
#include "runtime/transfer/host_memory.h"
#include "torch_ext/device/checksummers.h"
#include "torch_ext/device/profiled_transfer.h"
#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {

void warn(const std::string& message) {
  TORCH_WARN("ebbtide: ", message);
}

std::unique_ptr<ManagedDevice> make_device(const Settings& settings, c10::Device device) {
  if (settings.make_traced_device) return settings.make_traced_device();
  return device.is_cpu() ? make_cpu_device(settings.cpu_account) : make_accelerator_device(device);
}

planner::Limits limits_for(const Settings& settings, ManagedDevice& device) {
  planner::Limits limits{.recompute = settings.recompute};
  limits.device_bytes =
      !settings.budget
          ? device.default_budget_bytes()
          : settings.budget->bytes(settings.budget->is_share ? device.total_bytes() : 0);
  if (const auto& host = settings.host_budget) {
    limits.host_bytes = host->bytes(host->is_share ? runtime::read_host_memory().total_bytes : 0);
  } else if (!device.torch_device().is_cpu()) {
    limits.host_bytes =
        runtime::read_host_memory().available_bytes / 2 / runtime::ranks_on_host(device.count());
  }
  return limits;
}

std::unique_ptr<runtime::TransferBackend> make_transfer(const Settings& settings,
                                                        const planner::Limits& limits,
                                                        ManagedDevice& device) {
  if (limits.host_bytes == 0) return nullptr;
  return named_in_profiler(device.make_transfer(settings.link_bytes_per_second, warn));
}

std::unique_ptr<runtime::Checksummer> make_checksummer(const Settings& settings,
                                                       const planner::Limits& limits,
                                                       ManagedDevice& device) {
  if (settings.verification == Verification::kOff || !limits.recompute) return nullptr;
  if (device.torch_device().is_cpu()) return make_cpu_checksummer();
  if (!device.is_accelerator()) return nullptr;
  return make_accelerator_checksummer(device, limits.device_bytes,
                                      settings.verification == Verification::kAll);
}

runtime::PlanningOptions planning_options(const Settings& settings) {
  const auto log_plan = [log = settings.log](const planner::Problem& problem,
                                             const planner::Plan& plan) {
    if (host_language().log != nullptr) host_language().log(planner::plan_line(problem, plan));
    try {
      if (log) log(planner::plan_line(problem, plan));
    } catch (const std::exception& error) {
      warn(std::string("the log callback threw: ") + error.what());
    }
  };
  return {settings.saved_plan, log_plan};
}

}  // namespace ebbtide::torch_ext

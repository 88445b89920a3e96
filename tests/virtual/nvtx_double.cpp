// Joins NVTX as a profiler would, and counts the ranges that it is shown.
#include <nvtx3/nvToolsExt.h>

#include "tests/virtual/machine.h"

namespace {

using ebbtide::virtual_device::Machine;

int push_range(const char* name) {
  const std::lock_guard lock(Machine::get().mutex);
  ++Machine::get().counts[std::string("range ") + name];
  return static_cast<int>(Machine::get().counts["open ranges"]++);
}

int pop_range() {
  const std::lock_guard lock(Machine::get().mutex);
  return static_cast<int>(--Machine::get().counts["open ranges"]);
}

}  // namespace

/// NVTX calls this in the library that NVTX_INJECTION64_PATH names.
extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions = nullptr;
  unsigned size = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &size) == 0) return 0;
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(&push_range);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(&pop_range);
  return 1;
}

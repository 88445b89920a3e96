// What makes cuBLAS and cuDNN pick one kernel or another, and so give other bits.
#include <ATen/Context.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <thread>
#include <tuple>

#include "tests/virtual/torch_device.h"

namespace ebbtide::virtual_device {
namespace {

enum class Engine : std::uint8_t { kBest, kFallback };
using Engines = std::map<std::tuple<std::thread::id, std::string, std::uint64_t>, Engine>;

/// As in torch, each thread has its own, and an entry changes only when its workspace is refused.
Engines& cached_engines() {
  static auto* const engines = new Engines;
  return *engines;
}

c10::DataPtr allocate_workspace(double bytes) {
  return c10::GetAllocator(kType)->allocate(static_cast<std::size_t>(bytes));
}

template <typename Context>
std::uint64_t depthwise_choice(const Context& flags) {
  if constexpr (requires { flags.cudnnDepthwiseKernel(); }) {
    return static_cast<std::uint64_t>(flags.cudnnDepthwiseKernel());
  }
  return 0;
}

LibraryCall call_convolution(const std::string& op_name, std::uint64_t shape_key) {
  const Behaviour& behaviour = Machine::get().behaviour;
  // A benchmark goes by timings, so each thread may find another winner.
  const bool finds_other = at::globalContext().benchmarkCuDNN() && op_name == "aten::convolution" &&
                           torch::autograd::get_current_graph_task_id() != -1;
  Engine& cached = cached_engines()
                       .try_emplace({std::this_thread::get_id(), op_name, shape_key},
                                    finds_other ? Engine::kFallback : Engine::kBest)
                       .first->second;
  for (const Engine engine :
       {cached, cached == Engine::kBest ? Engine::kFallback : Engine::kBest}) {
    try {
      const bool is_best = engine == Engine::kBest;
      LibraryCall call{allocate_workspace(is_best ? behaviour.convolution_workspace_bytes
                                                  : behaviour.fallback_workspace_bytes),
                       2 * depthwise_choice(at::globalContext()) + (is_best ? 0 : 1)};
      if (!is_best) ++Machine::get().counts["fallback engines"];
      cached = engine;
      return call;
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): so does torch.
    }
  }
  ++Machine::get().counts["convolutions without an engine"];
  C10_THROW_ERROR(Error, "GET was unable to find an engine to execute this computation");
}

}  // namespace

LibraryCall call_library(const std::string& op_name, std::uint64_t shape_key) {
  if (op_name.starts_with("aten::convolution")) return call_convolution(op_name, shape_key);
  if (!op_name.ends_with("mm")) return {};
  return {{},
          static_cast<std::uint64_t>(at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0))};
}

void forget_engines() {
  cached_engines().clear();
}

}  // namespace ebbtide::virtual_device

#include "torch_ext/capture/save_interception.h"

#include <torch/csrc/autograd/engine.h>

namespace ebbtide::torch_ext {
namespace {

using torch::autograd::Engine;

Engine* real_engine = nullptr;
bool (*is_interception_wanted)() = nullptr;
Hooks (*make_own_hooks)(Hooks) = nullptr;

// These take their parameters from the base class, where they change from release to release.
template <typename>
struct ForwardsExecute;
template <typename Result, typename... Arguments>
struct ForwardsExecute<Result (Engine::*)(Arguments...)> : Engine {
  Result execute(Arguments... arguments) override {
    return real_engine->execute(std::forward<Arguments>(arguments)...);
  }
};

template <typename>
struct ForwardsGraphTasks;
template <typename Result, typename... Arguments>
struct ForwardsGraphTasks<Result (Engine::*)(Arguments...)>
    : ForwardsExecute<decltype(&Engine::execute)> {
  Result execute_with_graph_task(Arguments... arguments) override {
    return real_engine->execute_with_graph_task(std::forward<Arguments>(arguments)...);
  }
};

/// Autograd asks the default engine for the hooks of each tensor that it saves. This one answers
/// that question, and passes every other on.
struct InterceptingEngine final : ForwardsGraphTasks<decltype(&Engine::execute_with_graph_task)> {
  Hooks get_default_saved_variable_hooks() override {
    return make_own_hooks(real_engine->get_default_saved_variable_hooks());
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real_engine->make_anomaly_metadata();
  }

#if __has_include(<ATen/NodeCreationHooks.h>)
  auto get_node_creation_hooks()
      -> decltype(std::declval<Engine>().get_node_creation_hooks()) override {
    return real_engine->get_node_creation_hooks();
  }
#endif
};

Engine& choose_engine() {
  // Never destroyed: threads may save tensors while the process exits.
  static auto* const intercepting = new InterceptingEngine;
  return is_interception_wanted() ? *intercepting : *real_engine;
}

}  // namespace

void intercept_saved_tensors(bool (*is_wanted)(), Hooks (*make_hooks)(Hooks users)) {
  real_engine = &Engine::get_default_engine();
  is_interception_wanted = is_wanted;
  make_own_hooks = make_hooks;
  torch::autograd::set_default_engine_stub(&choose_engine);
}

}  // namespace ebbtide::torch_ext

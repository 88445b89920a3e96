// What `ebbtide check` and the tests ask of the runtime's inside.
#include "python/bindings.h"
#include "torch_ext/device/transfer_trial.h"
#include "torch_ext/ops/replay_table.h"
#include "torch_ext/step/session_setup.h"
#include "torch_ext/step/thread_state.h"

namespace ebbtide::torch_ext {
namespace {

template <typename Use>
auto with_open_step(const Use& use) {
  const ThreadState::Sessions sessions = ThreadState::find_or_make().settle();
  TORCH_CHECK(!sessions.empty(), "ebbtide: this thread has no open step");
  const Session::Lock lock(*sessions.back());
  return use(*sessions.back());
}

void evict_all(Session& session) {
  while (session.engine().evict(session.device().used_bytes())) {
  }
}

}  // namespace

void bind_checks(py::module_& module) {
  using torch::wrap_pybind_function;
  py::class_<TransferTrial>(module, "TransferTrial")
      .def_readonly("rules", &TransferTrial::rules)
      .def_readonly("bytes_per_second", &TransferTrial::bytes_per_second);
  module.def("try_transfers",
             wrap_pybind_function([](c10::Device device) { return try_transfers(device, warn); }));
  module.def("evict_all", wrap_pybind_function([] { with_open_step(evict_all); }));
  module.def(
      "is_step_watched", wrap_pybind_function([] {
        return with_open_step([](Session& session) { return session.engine().is_watched(); });
      }));
  module.def("is_disabled", [] { return Settings(Options{}).is_disabled; });
  module.def("is_in_replay_table",
             [](const std::string& name) { return find_replay_class(name).has_value(); });
}

}  // namespace ebbtide::torch_ext

#include "python/bindings.h"

#include <ebbtide/mark.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "python/allocator_bindings.h"
#include "python/saved_tensor_bindings.h"
#include "torch_ext/api/program_events.h"
#include "torch_ext/api/scope.h"
#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {
namespace {

/// Torch passes a Python exception on unchanged, from any op and from backward's threads.
[[noreturn]] void raise_budget_error(const Refusal& refusal) {
  const py::gil_scoped_acquire gil;
  const py::object error =
      py::module_::import("ebbtide._calls").attr("budget_error")(Refusal(refusal));
  py::set_error(py::type::of(error), error);
  throw py::error_already_set();
}

Tensors list_wrapped_weights() {
  if (Py_IsInitialized() == 0) return {};
  const py::gil_scoped_acquire gil;
  return py::module_::import("ebbtide._forward").attr("wrapped_weights")().cast<Tensors>();
}

std::unique_ptr<OpenScope> enter_model_of(const at::Tensor& weight) {
  if (Py_IsInitialized() == 0) return nullptr;
  const py::gil_scoped_acquire gil;
  const py::object scope = py::module_::import("ebbtide._forward").attr("enter_model_of")(weight);
  return scope.is_none() ? nullptr : std::move(scope.cast<Open<Scope>&>().guard);
}

void run_without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  wait();
}

void log_line(const std::string& line) {
  const py::gil_scoped_acquire gil;
  py::module_::import("logging").attr("getLogger")("ebbtide").attr("info")(line);
}

void report_pointers() {
  const py::gil_scoped_acquire gil;
  py::module_::import("ebbtide._torch_patches").attr("report_pointers")();
}

NamedWeights name_all_weights() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("ebbtide._forward").attr("all_named_weights")().cast<NamedWeights>();
}

void bind_runtime(py::module_& module) {
  // Turns torch's C++ warnings and errors into Python's.
  using torch::wrap_pybind_function;
  py::class_<OptimizerState, std::shared_ptr<OptimizerState>>(module, "OptimizerState")
      .def(py::init<const std::vector<std::pair<at::Tensor, at::Tensor>>&>())
      .def("is_stale", &OptimizerState::is_stale);
  py::class_<RuntimeCore, std::shared_ptr<RuntimeCore>>(module, "RuntimeCore")
      .def(py::init([](const PythonAmount& budget, const PythonAmount& host_budget,
                       const PythonAmount& link_bandwidth, bool recompute, const std::string& plan,
                       const std::string& verify, bool split_ops, bool offload_state) {
        return std::make_shared<RuntimeCore>(
            Settings({to_amount(budget), to_amount(host_budget), to_amount(link_bandwidth),
                      recompute, plan, verify, split_ops, offload_state}));
      }))
      .def("stats", wrap_pybind_function([](RuntimeCore& core) { return to_dict(core.stats()); }))
      .def("last_step", wrap_pybind_function([](RuntimeCore& core, const NamedWeights& weights) {
             return std::make_shared<planner::Step>(core.last_step(weights));
           }))
      .def("check_device", wrap_pybind_function([](RuntimeCore& core, const Tensors& weights) {
             core.check_device(weights);
           }))
      .def("is_disabled", &RuntimeCore::is_disabled)
      .def("expect_parts", &RuntimeCore::expect_parts)
      .def("note_call_without_graph",
           wrap_pybind_function([](RuntimeCore& core) { core.note_call_without_graph(); }))
      .def("retire",
           wrap_pybind_function([](RuntimeCore& core, bool restores) { core.retire(restores); }))
      .def("begin_loading",
           wrap_pybind_function([](RuntimeCore& core, c10::Device device, const Tensors& weights) {
             core.begin_loading(device, weights);
           }))
      .def("end_loading", wrap_pybind_function([](RuntimeCore& core, const Tensors& weights) {
             core.end_loading(weights);
           }))
      .def("expect_optimizer_state",
           wrap_pybind_function([](RuntimeCore& core, const Tensors& weights, std::int64_t bytes) {
             core.expect_optimizer_state(weights, bytes);
           }))
      .def("has_weight_among", wrap_pybind_function([](RuntimeCore& core, const Tensors& weights) {
             return core.has_weight_among(weights);
           }))
      .def("drop_weak_references",
           wrap_pybind_function([](RuntimeCore& core, const Tensors& tensors) {
             core.drop_weak_references(tensors);
           }))
      .def("may_move_state_of", wrap_pybind_function([](RuntimeCore& core, const Tensors& weights) {
             return core.may_move_state_of(weights);
           }))
      .def("begin_update", wrap_pybind_function([](RuntimeCore& core, const Tensors& parameters,
                                                   bool is_made_of_ops) {
             return core.begin_update(parameters, is_made_of_ops);
           }))
      .def("end_update", wrap_pybind_function([](RuntimeCore& core, const OptimizerState& state) {
             core.end_update(state);
           }));

  py::class_<Open<Scope>>(module, "Scope")
      .def(py::init([](std::shared_ptr<RuntimeCore> core, Tensors weights, Tensors inputs,
                       std::vector<std::shared_ptr<OptimizerState>> state,
                       std::int64_t foreseen_optimizer_bytes, bool is_sharded, bool is_explicit,
                       std::int64_t call_number, bool is_part_call) {
        return Open<Scope>{std::make_unique<Scope>(
            std::move(core),
            StepTensors{std::move(weights), std::move(inputs), std::move(state), is_sharded,
                        &name_all_weights, foreseen_optimizer_bytes, call_number, is_part_call},
            is_explicit)};
      }))
      .def("needs_hold", [](Open<Scope>& scope) { return scope.guard->needs_hold(); })
      .def("hold_by",
           [](Open<Scope>& scope, const at::Tensor& result) { scope.guard->hold_by(result); })
      .def("close", [](Open<Scope>& scope, bool has_failed) {
        if (scope.guard && has_failed) scope.guard->fail();
        scope.guard.reset();
      });
  module.def("note_pointer", &note_pointer_taken);
  module.def("before_export", &before_export);
  module.def("outside_save_count", &outside_save_count);
  module.def("enter_sharded_module",
             wrap_pybind_function([](const Tensors& weights) { enter_sharded_module(weights); }));
  module.def("leave_sharded_module",
             wrap_pybind_function([](const Tensors& outputs) { leave_sharded_module(outputs); }));
}

void bind_marks(py::module_& module) {
  py::enum_<Mark>(module, "Mark")
      .value("none", Mark::kNone)
      .value("never_recompute", Mark::kNeverRecompute)
      .value("offload", Mark::kOffload)
      .value("keep", Mark::kKeep);
  py::class_<Open<MarkScope>>(module, "MarkScope")
      .def(py::init([](Mark mark) { return Open<MarkScope>{std::make_unique<MarkScope>(mark)}; }))
      .def("close", [](Open<MarkScope>& scope) { scope.guard.reset(); });
  module.def("mark", &mark);
}

}  // namespace
}  // namespace ebbtide::torch_ext

PYBIND11_MODULE(_native, module) {
  using namespace ebbtide::torch_ext;  // NOLINT(google-build-using-namespace)
  host_language() = {.throw_budget_error = &raise_budget_error,
                     .list_wrapped_weights = &list_wrapped_weights,
                     .enter_model_of = &enter_model_of,
                     .run_blocking = &run_without_gil,
                     .keep_attributes = &keep_attributes,
                     .report_pointers = &report_pointers,
                     .log = &log_line,
                     .reports_optimizers = true};
  allocator_access() = allocator_access_through_python();
  bind_stats(module);
  bind_runtime(module);
  bind_marks(module);
  bind_saved_tensors(module);
  bind_reports(module);
  bind_refusals(module);
  bind_tracing(module);
  bind_checks(module);
}

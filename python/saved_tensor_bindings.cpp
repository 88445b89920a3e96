#include "python/saved_tensor_bindings.h"

#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>

#include "torch_ext/api/program_events.h"

namespace ebbtide::torch_ext {
namespace {

py::object as_it_was_saved(py::object unpacked, const SavedObject& saved) {
  if (saved.tensor.defined()) return py::cast(saved.tensor);
  if (!saved.attributes) return unpacked;
  const py::handle kept =
      static_cast<c10::SafePyObject*>(saved.attributes.get())->ptr(getPyInterpreter());
  const auto [type, dictionary] = kept.cast<std::pair<py::object, py::object>>();
  if (!type.is(py::type::handle_of(unpacked))) unpacked.attr("__class__") = type;
  if (PyObject_GenericSetDict(unpacked.ptr(), dictionary.ptr(), nullptr) != 0) {
    throw py::error_already_set();
  }
  return unpacked;
}

py::tuple as_they_were_saved(const py::object& unpack, const py::object& context) {
  py::list tensors;
  const std::vector<SavedObject> saved = list_unpacked([&] { tensors = unpack(context); });
  // Either all of a Function's saves are Ebbtide's, apart from those of None, or none is.
  auto next = saved.begin();
  for (std::size_t at = 0; at < tensors.size() && next != saved.end(); ++at) {
    if (!tensors[at].is_none()) tensors[at] = as_it_was_saved(tensors[at], *next++);
  }
  return {std::move(tensors)};
}

}  // namespace

std::shared_ptr<void> keep_attributes(const at::Tensor& tensor) {
  // Ops run without the interpreter's lock, and only a Function's backward sees what it has saved.
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (object == nullptr || Py_IsInitialized() == 0 || PyGILState_Check() == 0) return nullptr;
  py::tuple kept =
      py::make_tuple(py::type::handle_of(object),
                     py::reinterpret_steal<py::object>(PyObject_GenericGetDict(object, nullptr)));
  return std::make_shared<c10::SafePyObject>(kept.release().ptr(), getPyInterpreter());
}

void bind_saved_tensors(py::module_& module) {
  module.def("as_they_were_saved", &as_they_were_saved);
}

}  // namespace ebbtide::torch_ext

// Gives a custom Function's backward the very objects that its forward saved.
#pragma once

#include "python/bindings.h"

namespace ebbtide::torch_ext {

/// See HostLanguage::keep_attributes.
std::shared_ptr<void> keep_attributes(const at::Tensor& tensor);

void bind_saved_tensors(py::module_& module);

}  // namespace ebbtide::torch_ext

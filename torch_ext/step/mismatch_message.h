#pragma once

#include <string>

#include "runtime/values/verifier.h"
#include "torch_ext/step/step_export.h"

namespace ebbtide::torch_ext {

/// Names the op and its module, and says what to do. `recording` is of the open step so far.
std::string explain(const runtime::Mismatch& mismatch, const runtime::Recording& recording,
                    const ModuleNames& names);

}  // namespace ebbtide::torch_ext

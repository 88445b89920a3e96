#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <unordered_map>

#include "planner/step.h"
#include "runtime/record/recording.h"
#include "torch_ext/step/holdings.h"

namespace ebbtide::torch_ext {

/// The names of modules, by runtime::OpDetail::owner.
using ModuleNames = std::unordered_map<std::uintptr_t, std::string>;

inline constexpr const char* kNoGraphYet =
    "ebbtide: there is no graph yet: no step has run through backward";

/// An op that reads a weight belongs to that weight's module.
ModuleNames modules_of(const NamedWeights& weights);

/// The recording's graph with its notes. An op with no owner is named by the ops around it.
planner::Step to_step(const runtime::Recording& recording, const ModuleNames& names);

}  // namespace ebbtide::torch_ext

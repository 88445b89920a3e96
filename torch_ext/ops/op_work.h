#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "planner/step.h"
#include "runtime/values/details.h"
#include "torch_ext/ops/op_traits.h"

namespace ebbtide::torch_ext {

/// From the defined tensors among the op's arguments, in order, and the bytes that it wrote.
planner::Work work_of(const OpTraits& traits, c10::ArrayRef<at::Tensor> tensors,
                      c10::ArrayRef<c10::IValue> results, std::int64_t written_bytes);

/// What reading the tensor touches: no more than its storage. 0 unless it is plain.
std::int64_t element_bytes(const at::Tensor& tensor);

runtime::Shape shape_of(const at::Tensor& tensor);

}  // namespace ebbtide::torch_ext

// What a language tells, or asks, of the thread rather than of one runtime.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {

/// See GatheredWeights.
void enter_sharded_module(c10::ArrayRef<at::Tensor> weights);
void leave_sharded_module(c10::ArrayRef<at::Tensor> outputs);

/// Rises while any thread builds a graph outside all steps, as long as some model is wrapped.
std::int64_t outside_save_count();

/// See list_unpacked_tensors.
std::vector<SavedObject> list_unpacked(c10::function_ref<void()> unpack);

/// See OutsideUse::note_pointer.
void note_pointer_taken(const at::Tensor& tensor);

/// Returns what DLPack must be given in the tensor's place. See alias_for_export.
at::Tensor before_export(const at::Tensor& tensor);

/// Whether the thread is outside every op, backward and call into a model, so that it can trace.
bool is_thread_at_rest();

}  // namespace ebbtide::torch_ext

// The storages that other libraries look at through DLPack. Their bytes must stay where they are.
// Any thread may call these, also before a runtime knows the storage.
#pragma once

#include <ATen/core/Tensor.h>

namespace ebbtide::torch_ext {

/// Returns a new tensor over the same bytes, for the export alone to hold.
at::Tensor alias_for_export(const at::Tensor& tensor);

/// Whether such an alias of the storage is alive.
bool has_live_export(const void* storage_identity);

}  // namespace ebbtide::torch_ext

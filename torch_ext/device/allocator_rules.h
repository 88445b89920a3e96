// How an accelerator's allocator is set up, as far as that bears on a budget.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace ebbtide::torch_ext {

/// Throws c10::Error, naming the allocator, if it does not count each allocation as it happens.
void refuse_uncounted_allocator(c10::Device device);
/// The same for the first accelerator that holds any of these, if there is one.
void refuse_uncounted_allocator(c10::ArrayRef<at::Tensor> weights);

/// What the allocator can still get from the driver, within the process's memory fraction.
std::int64_t unreserved_bytes(c10::Device device);

/// How much larger than its request a block may be, under the present settings.
struct BlockRounding {
  /// For the few blocks that one op makes.
  std::int64_t op_bytes = 0;
  /// On top of that, as a share of the request.
  double share = 0;
};

BlockRounding block_rounding();

}  // namespace ebbtide::torch_ext

// A launch says nothing of a kernel's length. Whoever knows its tensors adds that afterwards.
#pragma once

#include <optional>
#include <span>

#include "tests/null_card/card.h"

namespace ebbtide::null_card {

/// The stream of this thread's latest launch, until the kernel has been given its length.
std::optional<cudaStream_t>& untimed_stream();

/// For a kernel whose length is added afterwards.
void launch(cudaStream_t stream);

/// Keeps the stream busy for a kernel with this arithmetic and these operands.
void add_kernel_time(cudaStream_t stream, double flops, std::span<const Operand> operands);

/// For a product or a convolution of a library, whose size the call itself tells.
void run_product(cudaStream_t stream, double flops, bool is_half,
                 std::span<const Operand> operands);

}  // namespace ebbtide::null_card

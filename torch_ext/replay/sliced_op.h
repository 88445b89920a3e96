// Softmax's backward takes up to two more copies of its gradient, which sets the floor of most
// models with explicit attention. No row of its result depends on another, nor on how many there
// are, so slices along the first dimension give the same bits.
#pragma once

#include <cstdint>

#include "torch_ext/ops/invocation.h"

namespace ebbtide::torch_ext {

/// The size of the first dimension; 0 for a call that must run whole.
std::int64_t independent_rows(const OpTraits& traits, c10::DispatchKeySet keys,
                              c10::ArrayRef<c10::IValue> arguments);

/// For a call with that many independent rows. Returns whether it has run it.
bool run_in_slices(std::int64_t rows, Invocation& call);

}  // namespace ebbtide::torch_ext

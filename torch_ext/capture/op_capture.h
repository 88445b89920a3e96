#pragma once

#include "torch_ext/ops/invocation.h"

namespace ebbtide::torch_ext {

/// Whether nothing need see this call, because it will come back through the dispatcher: cast by
/// autocast, or as the ops that it is made of.
bool may_pass_unseen(const c10::OperatorHandle& op, const OpTraits& traits,
                     c10::DispatchKeySet keys);

/// Runs the call, and tells the thread's sessions what they need to know of it.
void capture(Invocation& call);

}  // namespace ebbtide::torch_ext

#pragma once

#include <ATen/core/stack.h>

#include "torch_ext/ops/op_traits.h"

namespace ebbtide::torch_ext {

/// One call of an op on its way through the dispatcher, whether its arguments are boxed or not.
class Invocation {
 public:
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;

  /// Passes the call on to the keys below. If that throws, it may be called again.
  virtual void run() = 0;
  /// Ends the call with these results, in place of run().
  virtual void return_instead(torch::jit::Stack values) = 0;

  const c10::OperatorHandle& op;
  const OpTraits& traits;
  /// The keys below the capture's.
  c10::DispatchKeySet keys;
  /// They stay valid for as long as the invocation does, but run() may change a list among them.
  c10::ArrayRef<c10::IValue> arguments;
  /// Empty until the call has ended.
  c10::ArrayRef<c10::IValue> results;

 protected:
  Invocation(const c10::OperatorHandle& op, const OpTraits& traits, c10::DispatchKeySet keys)
      : op(op), traits(traits), keys(keys) {}
  ~Invocation() = default;
};

}  // namespace ebbtide::torch_ext

// What the library needs from the language that embeds it. Python's bindings fill this in.
#pragma once

#include <ebbtide/budget_error.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "torch_ext/support/open_scope.h"
#include "torch_ext/support/refusal.h"

namespace ebbtide::torch_ext {

/// What a saved tensor was to the program. Autograd gives backward a new object for it.
struct SavedObject {
  /// Undefined if the program has let go of it, or if plain autograd would not give it back either.
  at::Tensor tensor;
  std::shared_ptr<void> attributes;
};

struct HostLanguage {
  /// Must throw, as the error's counterpart in that language.
  void (*throw_budget_error)(const Refusal&) = [](const Refusal& refusal) {
    throw BudgetError(refusal.message(), refusal.lower_bound_bytes);
  };
  /// These two are needed if it calls RuntimeCore::expect_parts. The second opens a scope of the
  /// wrapped model that has this weight, or returns null.
  std::vector<at::Tensor> (*list_wrapped_weights)() = nullptr;
  std::unique_ptr<OpenScope> (*enter_model_of)(const at::Tensor& weight) = nullptr;
  /// Runs a wait for another thread, which may itself be waiting for the interpreter's lock.
  void (*run_blocking)(const std::function<void()>&) = [](const std::function<void()>& wait) {
    wait();
  };
  /// Keeps the class and the attributes of a tensor that is being saved, but not its memory.
  std::shared_ptr<void> (*keep_attributes)(const at::Tensor&) = [](const at::Tensor&) {
    return std::shared_ptr<void>();
  };
  /// Asks it to call note_pointer from now on, whenever the program takes a tensor's pointer.
  void (*report_pointers)() = [] {};
  /// Takes a line for the program's log, if it has one.
  void (*log)(const std::string&) = nullptr;
  /// It says when an optimizer steps, and what its state is.
  bool reports_optimizers = false;
};

HostLanguage& host_language();

/// An op of another thread may be waiting for this one, so no wait for it takes longer.
inline constexpr std::chrono::seconds kLongestWaitForOp(5);

template <typename Mutex>
void lock_without_deadlock(Mutex& mutex) {
  if (!mutex.try_lock()) host_language().run_blocking([&] { mutex.lock(); });
}

}  // namespace ebbtide::torch_ext

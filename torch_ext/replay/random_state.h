#pragma once

#include <ATen/core/Generator.h>

#include <mutex>

namespace ebbtide::torch_ext {

/// A generator's state at one moment.
class RandomState {
 public:
  /// `generator` may be undefined, which means the device's default.
  RandomState(const at::Generator& generator, c10::Device device);

  /// A private generator in that state.
  [[nodiscard]] at::Generator fork() const { return snapshot_.clone(); }
  /// Puts the generator itself back in that state.
  void rewind();

  /// Lends the generator that state for a scope, for ops that take no generator argument.
  class Loan {
   public:
    explicit Loan(RandomState& state);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

   private:
    std::unique_lock<std::recursive_mutex> turn_;
    RandomState& state_;
    at::Generator present_;
  };

  /// Held from taking a state to the end of its op, so that no other thread's step draws between.
  static std::unique_lock<std::recursive_mutex> take_turn();

 private:
  at::Generator generator_;
  at::Generator snapshot_;
};

}  // namespace ebbtide::torch_ext

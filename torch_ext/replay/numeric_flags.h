#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>

namespace ebbtide::torch_ext {

/// The settings, of the process and of the thread, that can change an op's bits.
class NumericFlags {
  using Values = std::array<std::int16_t, 26>;

 public:
  /// As they are now. A pointwise op depends on few of them, and is spared the rest.
  NumericFlags(c10::DeviceType device, bool is_pointwise);

  /// Puts the recorded flags in force for a scope, touching only those that differ.
  class Scope {
   public:
    explicit Scope(const NumericFlags& wanted);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const NumericFlags& wanted_;
    Values before_;
  };

  /// Autocast reaches the ops that a kernel calls, too.
  [[nodiscard]] c10::DispatchKeySet excluded_keys() const { return excluded_keys_; }

 private:
  [[nodiscard]] Values read() const;
  void change(const Values& from, const Values& to) const;

  c10::DeviceType device_;
  bool is_pointwise_;
  c10::DispatchKeySet excluded_keys_;
  Values values_;
};

}  // namespace ebbtide::torch_ext

#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>

namespace ebbtide {

/// A number of bytes, or text such as "7GiB", "7.5 GB" or "90%". Empty means the default.
class Amount {
 public:
  Amount() = default;
  // NOLINTBEGIN(google-explicit-constructor): options are written as plain numbers and strings.
  template <typename Number>
  requires(std::is_arithmetic_v<Number> && !std::is_same_v<Number, bool>) Amount(Number bytes)
      : value_(static_cast<double>(bytes)) {}
  Amount(std::string text) : value_(std::move(text)) {}
  Amount(const char* text) : value_(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] const std::variant<std::monostate, double, std::string>& value() const {
    return value_;
  }

 private:
  std::variant<std::monostate, double, std::string> value_;
};

struct Options {
  /// The most tensor memory on the device at any moment of a step. A percentage is of the
  /// device's total. Default: what the device has free; steps leave a margin of it where they
  /// can.
  Amount budget{};
  /// The most host memory for offload; 0 turns offload off. A percentage is of the host's total.
  /// Default: half of the available RAM on a GPU, 0 on the CPU.
  Amount host_budget{};
  /// Bytes a second each way, also as "12GB/s". On a GPU it replaces the measured rate; on the CPU
  /// it paces the copy threads.
  Amount link_bandwidth{};
  bool recompute = true;
  /// A plan file. It is followed once the first step has shown that it matches. If it does not,
  /// there is a warning, and a new plan is made.
  std::filesystem::path plan{};
  /// How much of each recomputed value is compared with the original: "all", "sample" or "off".
  /// If they differ, backward throws c10::Error.
  std::string verify = "all";
  /// False never runs a chain of ops in pieces, nor moves a tensor that the program still holds.
  /// Either happens only where the budget cannot be kept otherwise.
  bool split_ops = true;
  /// False leaves weights, gradients and optimizer state on the device. Otherwise they wait in host
  /// memory, inside `host_budget`, where nothing else keeps the budget.
  bool offload_state = true;
  /// For wrap(), in place of `module->to(device)`, as "cuda": a module that is larger than the
  /// budget is never on the device whole.
  std::string device{};
  /// Takes one line for each plan, with what it saves and what it costs. It is called in the middle
  /// of a step, so it must not use tensors. If it throws, that becomes a warning.
  std::function<void(const std::string&)> log{};
};

}  // namespace ebbtide

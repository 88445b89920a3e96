// The card and the host that are simulated. docs/null-card.md lists the variables.
#pragma once

#include <cstddef>
#include <cstdlib>

namespace ebbtide::null_card {

inline constexpr std::size_t kMebibyte = 1 << 20;

inline double setting(const char* variable, double otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::strtod(text, nullptr) : otherwise;
}

/// The defaults are an RTX 4060's, at the rates that large kernels reach.
struct Settings {
  std::size_t total_bytes = setting("NULL_CARD_MIB", 8188) * kMebibyte;
  std::size_t context_bytes = setting("NULL_CARD_CONTEXT_MIB", 700) * kMebibyte;
  double pin_limit_bytes = setting("NULL_CARD_PIN_MIB", 1e9) * kMebibyte;
  /// 0 stands for the real host's.
  double host_bytes = setting("NULL_CARD_HOST_MIB", 0) * kMebibyte;
  double half_flops_per_second = setting("NULL_CARD_TFLOPS", 28) * 1e12;
  double float_flops_per_second = half_flops_per_second / 3;
  double memory_bytes_per_second = setting("NULL_CARD_MEMORY_GBS", 235) * 1e9;
  double link_bytes_per_second = setting("NULL_CARD_LINK_GBS", 12.8) * 1e9;
  int copy_engines = setting("NULL_CARD_COPY_ENGINES", 2);
  int multiprocessors = setting("NULL_CARD_MULTIPROCESSORS", 24);
  int threads_per_multiprocessor = setting("NULL_CARD_MULTIPROCESSOR_THREADS", 1536);
  /// What a second of this machine's processor time counts for. With 0, times repeat exactly.
  double host_time_scale = setting("NULL_CARD_HOST_TIME_SCALE", 1);
};

inline const Settings& settings() {
  static const Settings read;
  return read;
}

// These are guesses.
inline constexpr double kPinBytesPerSecond = 2e9;
inline constexpr double kCallSeconds = 1e-6;
inline constexpr double kLaunchSeconds = 3e-6;
inline constexpr double kLibraryCallSeconds = 3 * kLaunchSeconds;
inline constexpr double kShortestKernelSeconds = 2e-6;
inline constexpr double kWakeSeconds = 8e-6;
inline constexpr double kMapSeconds = 200e-6;

}  // namespace ebbtide::null_card

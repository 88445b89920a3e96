#include <ebbtide/bytes.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <utility>

namespace ebbtide {
namespace {

constexpr std::array<std::pair<std::string_view, double>, 10> kUnits{{{"", 1},
                                                                      {"b", 1},
                                                                      {"kb", 1e3},
                                                                      {"mb", 1e6},
                                                                      {"gb", 1e9},
                                                                      {"tb", 1e12},
                                                                      {"kib", 0x1p10},
                                                                      {"mib", 0x1p20},
                                                                      {"gib", 0x1p30},
                                                                      {"tib", 0x1p40}}};

// Leaves room to add sizes up without overflow.
constexpr double kLargestBytes = 0x1p60;

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  const auto first = text.find_first_not_of(kBlank);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kBlank) - first + 1);
}

[[noreturn]] void refuse(std::string_view text, const std::string& reason) {
  throw std::invalid_argument("\"" + std::string(text) + "\" is not a size: " + reason);
}

}  // namespace

std::int64_t parse_bytes(std::string_view text) {
  const std::string_view trimmed = trim(text);
  if (trimmed.find(',') != std::string_view::npos) {
    refuse(text, "a comma is ambiguous; write 1.5GiB or 1500MB");
  }
  double number = 0;
  const auto [rest, error] =
      std::from_chars(trimmed.data(), trimmed.data() + trimmed.size(), number);
  if (error != std::errc() || !std::isfinite(number)) {
    refuse(text, "expected a number and a unit, such as 7GiB or 7.5 GB");
  }
  if (number < 0) refuse(text, "it is negative");

  std::string unit(trim(trimmed.substr(static_cast<std::size_t>(rest - trimmed.data()))));
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto* found = std::ranges::find(kUnits, unit, [](const auto& u) { return u.first; });
  if (found == kUnits.end()) {
    refuse(text, "the unit must be B, kB, MB, GB, TB (powers of 1000) or KiB, MiB, GiB, TiB");
  }
  if (found->second == 1 && number != std::floor(number)) {
    refuse(text, "a fraction of a byte needs a unit, such as 7.5GiB");
  }
  const double bytes = number * found->second;
  if (bytes > kLargestBytes) refuse(text, "it is too large");
  return std::llround(bytes);
}

std::string format_bytes(std::int64_t bytes) {
  constexpr std::array<const char*, 4> kNames{"KiB", "MiB", "GiB", "TiB"};
  if (std::abs(bytes) < 1024) return std::to_string(bytes) + " B";
  double scaled = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; std::abs(scaled) >= 1024 && unit + 1 < kNames.size(); ++unit) scaled /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s", scaled, kNames.at(unit));
  return text.data();
}

}  // namespace ebbtide

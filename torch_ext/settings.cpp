#include "torch_ext/settings.h"

#include <ebbtide/bytes.h>

#include <charconv>
#include <cmath>
#include <stdexcept>
#include <string_view>

namespace ebbtide::torch_ext {
namespace {

[[noreturn]] void refuse(const char* option, const std::string& reason) {
  throw std::invalid_argument(std::string("ebbtide: ") + option + ": " + reason);
}

/// Removes the suffix, and any blanks around it, if the text ends in it.
bool strip_suffix(std::string_view& text, std::string_view suffix) {
  const auto trim_end = [&] { text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1); };
  trim_end();
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  trim_end();
  return true;
}

Size read_text(const char* option, const std::string& whole, bool is_rate) {
  std::string_view text = whole;
  if (is_rate) strip_suffix(text, "/s");
  if (is_rate || !strip_suffix(text, "%")) {
    try {
      return {static_cast<double>(parse_bytes(text))};
    } catch (const std::invalid_argument& error) {
      refuse(option, error.what());
    }
  }
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  double percent = -1;
  const char* const end = text.data() + text.size();
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the end.
  if (std::from_chars(text.data(), end, percent).ptr != end || !(percent >= 0 && percent <= 100)) {
    refuse(option, "\"" + whole + "\" is not a percentage from 0% to 100%");
  }
  return {percent / 100, true};
}

std::optional<Size> read(const char* option, const Amount& amount, bool is_rate = false) {
  if (const auto* text = std::get_if<std::string>(&amount.value())) {
    return read_text(option, *text, is_rate);
  }
  const auto* bytes = std::get_if<double>(&amount.value());
  if (bytes == nullptr) return std::nullopt;
  if (!(*bytes >= 0 && *bytes <= 0x1p60)) refuse(option, "the number of bytes is out of range");
  if (*bytes < 1024 && *bytes != std::floor(*bytes)) {
    refuse(option,
           R"(a number means bytes; write a unit or a percentage, as in "7.5GiB" or "90%")");
  }
  return Size{*bytes};
}

}  // namespace

Settings::Settings(const Options& options)
    : budget(read("budget", options.budget)),
      host_budget(read("host_budget", options.host_budget)),
      recompute(options.recompute) {
  if (budget && budget->number == 0) refuse("budget", "it must be more than zero");
  if (const auto rate = read("link_bandwidth", options.link_bandwidth, true)) {
    if (rate->number == 0) {
      refuse("link_bandwidth", "it must be more than zero; host_budget=0 turns offload off");
    }
    link_bytes_per_second = rate->number;
  }
}

}  // namespace ebbtide::torch_ext

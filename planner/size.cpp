#include "planner/size.h"

#include <ebbtide/bytes.h>

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <string>

namespace ebbtide::planner {
namespace {

/// Removes the suffix, and any blanks around it, if the text ends in it.
bool strip_suffix(std::string_view& text, std::string_view suffix) {
  const auto trim_end = [&] { text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1); };
  trim_end();
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  trim_end();
  return true;
}

}  // namespace

Size parse_size(std::string_view text) {
  std::string_view digits = text;
  if (!strip_suffix(digits, "%")) return {static_cast<double>(parse_bytes(text))};
  digits.remove_prefix(std::min(digits.find_first_not_of(' '), digits.size()));
  double percent = -1;
  const char* const end = digits.data() + digits.size();
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the end.
  if (std::from_chars(digits.data(), end, percent).ptr != end ||
      !(percent >= 0 && percent <= 100)) {
    throw std::invalid_argument("\"" + std::string(text) +
                                "\" is not a percentage from 0% to 100%");
  }
  return {percent / 100, true};
}

double parse_bytes_per_second(std::string_view text) {
  strip_suffix(text, "/s");
  return static_cast<double>(parse_bytes(text));
}

}  // namespace ebbtide::planner

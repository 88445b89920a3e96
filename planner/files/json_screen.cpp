#include "planner/files/json_screen.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace ebbtide::planner {
namespace {

constexpr std::size_t kMostDepth = 16;
constexpr std::size_t kMostKeys = 64;
constexpr std::size_t kMostListItems = 16'000'000;

class Screen final : public nlohmann::json::json_sax_t {
 public:
  bool null() override { return item(); }
  bool boolean(bool /*value*/) override { return item(); }
  bool number_integer(number_integer_t /*value*/) override { return item(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return item(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return item(); }
  bool string(string_t& /*value*/) override { return item(); }
  bool binary(binary_t& /*value*/) override { return item(); }
  bool start_object(std::size_t /*count*/) override { return open(); }
  bool start_array(std::size_t /*count*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& key) override {
    std::vector<std::string>& keys = open_.back().keys;
    const bool is_repeated = std::ranges::count(keys, key) > 0;
    keys.push_back(key);
    if (is_repeated) refuse("this key is given twice");
    if (keys.size() > kMostKeys) refuse("an object has more than 64 keys");
    return true;
  }

  bool parse_error(std::size_t /*offset*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    constexpr std::size_t kLongestMessage = 240;
    // It starts with the library's own code in brackets, and may end in a whole unclosed string.
    const std::string message = error.what();
    const bool is_cut = message.find("unexpected end of input") != std::string::npos ||
                        message.find("missing closing quote") != std::string::npos;
    refuse((is_cut ? "the file is cut short: " : "") +
           message.substr(message.find("] ") + 2, kLongestMessage));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    std::size_t item_count = 0;
  };

  [[noreturn]] void refuse(const std::string& reason) const {
    constexpr std::size_t kLongestKey = 40;
    std::string place;
    for (const Container& container : open_) {
      if (!container.keys.empty()) {
        place += (place.empty() ? "" : ".") + container.keys.back().substr(0, kLongestKey);
      } else if (container.item_count > 0) {
        place += "[" + std::to_string(container.item_count - 1) + "]";
      }
    }
    throw std::invalid_argument(place.empty() ? reason : place + ": " + reason);
  }

  bool item() {
    if (!open_.empty() && ++open_.back().item_count > kMostListItems) {
      refuse("a list has more than 16,000,000 items");
    }
    return true;
  }

  bool open() {
    item();
    if (open_.size() == kMostDepth) refuse("it is nested more than 16 deep");
    open_.emplace_back();
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  std::vector<Container> open_;
};

}  // namespace

void screen_json(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw std::invalid_argument("the file is UTF-16; save it as UTF-8");
  }
  Screen screen;
  nlohmann::json::sax_parse(text, &screen);
}

}  // namespace ebbtide::planner

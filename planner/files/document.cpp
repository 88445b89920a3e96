#include "planner/files/document.h"

#include <ebbtide/bytes.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "planner/files/json_screen.h"
#include "planner/size.h"

namespace ebbtide::planner {
namespace {

/// For a message.
std::string excerpt(const Json& json) {
  constexpr std::size_t kLongest = 40;
  if (json.is_structured()) return json.is_array() ? "a list" : "an object";
  const std::string line = json.dump(-1, ' ', true, Json::error_handler_t::replace);
  return line.size() <= kLongest ? line : line.substr(0, kLongest) + "...";
}

std::string listed(Node::Words words) {
  std::string text;
  for (const std::string_view word : words) (text += text.empty() ? "" : ", ") += word;
  return text;
}

}  // namespace

void Node::refuse(const std::string& reason) const {
  throw std::invalid_argument(place_.empty() ? reason : place_ + ": " + reason);
}

void Node::allow_only(Words keys) const {
  if (!json_->is_object()) refuse("expected an object, not " + excerpt(*json_));
  for (auto item = json_->begin(); item != json_->end(); ++item) {
    if (std::ranges::count(keys, item.key()) == 0) {
      refuse("the key " + excerpt(item.key()) + " is none of " + listed(keys));
    }
  }
}

std::optional<Node> Node::find(const char* key) const {
  if (!json_->is_object()) refuse("expected an object, not " + excerpt(*json_));
  const auto found = json_->find(key);
  if (found == json_->end() || found->is_null()) return std::nullopt;
  return Node(*found, place_.empty() ? key : place_ + "." + key);
}

Node Node::at(const char* key) const {
  if (std::optional<Node> found = find(key)) return *std::move(found);
  refuse(std::string("\"") + key + "\" is missing");
}

std::int32_t Node::length(std::int32_t least, std::int32_t most) const {
  if (!json_->is_array()) refuse("expected a list, not " + excerpt(*json_));
  if (std::cmp_less(json_->size(), least) || std::cmp_greater(json_->size(), most)) {
    refuse("it has " + std::to_string(json_->size()) + " items, but must have " +
           std::to_string(least) + (least == most ? "" : " to " + std::to_string(most)));
  }
  return static_cast<std::int32_t>(json_->size());
}

Node Node::operator[](std::int32_t index) const {
  return {json_->at(index), place_ + "[" + std::to_string(index) + "]"};
}

double Node::number(double least, double most) const {
  if (!json_->is_number()) refuse("expected a number, not " + excerpt(*json_));
  const auto number = json_->get<double>();
  if (number < least || number > most) {
    refuse(excerpt(*json_) + " is outside the range from " + excerpt(least) + " to " +
           excerpt(most));
  }
  return number;
}

std::int64_t Node::integer(std::int64_t least, std::int64_t most) const {
  const double whole = number(static_cast<double>(least), static_cast<double>(most));
  if (whole != std::floor(whole)) refuse("expected a whole number, not " + excerpt(*json_));
  return static_cast<std::int64_t>(whole);
}

std::int32_t Node::index(std::int32_t count, const char* things) const {
  const std::int64_t index = integer(-kMostBytes, kMostBytes);
  if (index < 0 || index >= count) {
    refuse(std::to_string(index) + " is not one of the " + std::to_string(count) + " " + things +
           ", which count from 0");
  }
  return static_cast<std::int32_t>(index);
}

std::int64_t Node::bytes() const {
  if (!json_->is_string()) return integer(0, kMostBytes);
  std::int64_t bytes = 0;
  try {
    bytes = parse_bytes(text());
  } catch (const std::invalid_argument& error) {
    refuse(error.what());
  }
  if (bytes > kMostBytes) refuse("it is more than the limit of " + format_bytes(kMostBytes));
  return bytes;
}

double Node::bytes_per_second() const {
  constexpr double kSlowest = 1e4;
  double rate = 0;
  try {
    if (json_->is_string()) rate = parse_bytes_per_second(text());
  } catch (const std::invalid_argument& error) {
    refuse(error.what());
  }
  if (!json_->is_string()) rate = number(0, 1e18);
  if (rate < kSlowest)
    refuse(R"(a bare number means bytes a second; write a unit, as in "12 GB/s")");
  return rate;
}

std::string Node::text() const {
  constexpr std::size_t kLongestText = 4096;
  if (!json_->is_string()) refuse("expected text, not " + excerpt(*json_));
  const auto& text = json_->get_ref<const std::string&>();
  if (text.size() > kLongestText) refuse("the text is longer than 4,096 bytes");
  return text;
}

int Node::choice(Words words) const {
  const auto* found = std::ranges::find(words, text());
  if (found == words.end()) refuse(excerpt(*json_) + " is none of " + listed(words));
  return static_cast<int>(found - words.begin());
}

bool Node::flag(const char* key, bool fallback) const {
  const std::optional<Node> found = find(key);
  if (!found) return fallback;
  if (!found->json_->is_boolean()) {
    found->refuse("expected true or false, not " + excerpt(*found->json_));
  }
  return found->json_->get<bool>();
}

std::int64_t Node::bytes(const char* key) const {
  const std::optional<Node> found = find(key);
  return found ? found->bytes() : 0;
}

double Node::seconds(const char* key) const {
  const std::optional<Node> found = find(key);
  return found ? found->number(0, kMostSeconds) : 0;
}

std::string Node::text(const char* key) const {
  const std::optional<Node> found = find(key);
  return found ? found->text() : "";
}

DeviceKind Node::device_kind() const {
  const std::optional<Node> found = find("kind");
  return static_cast<DeviceKind>(found ? found->choice({"cuda", "cpu"}) : 0);
}

const char* name_of(DeviceKind kind) {
  return kind == DeviceKind::kCuda ? "cuda" : "cpu";
}

Json parse_document(std::string_view text, std::string_view format, int newest_version) {
  screen_json(text);
  Json document = Json::parse(text);
  const Node root(document, "");
  const std::string wanted = "ebbtide-" + std::string(format);
  if (const std::string found = root.text("format"); found != wanted) {
    root.refuse("this is not a " + std::string(format) + " file: its \"format\" is " +
                (found.empty() ? "missing" : excerpt(found)) + ", not \"" + wanted + "\"");
  }
  if (const std::int64_t version = root.at("version").integer(1, kMostBytes);
      version > newest_version) {
    root.refuse("it has version " + std::to_string(version) + ", but this Ebbtide reads up to " +
                std::to_string(newest_version) + "; install a newer one");
  }
  return document;
}

Json new_document(std::string_view format, int version) {
  return {{"format", "ebbtide-" + std::string(format)}, {"version", version}};
}

std::string to_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_text(const Json& document) {
  std::string text = "{";
  for (auto entry = document.begin(); entry != document.end(); ++entry) {
    text += (entry == document.begin() ? "\n  " : ",\n  ") + to_line(entry.key()) + ": ";
    if (!entry->is_array() || entry->empty() || !entry->front().is_object()) {
      text += to_line(*entry);
      continue;
    }
    for (const Json& item : *entry) {
      text += (&item == &entry->front() ? "[\n    " : ",\n    ") + to_line(item);
    }
    text += "\n  ]";
  }
  return text + "\n}\n";
}

}  // namespace ebbtide::planner

// What the three file formats share: JSON with a format and a version, and errors that say where.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "planner/files/text_file.h"
#include "planner/step.h"

namespace ebbtide::planner {

using Json = nlohmann::ordered_json;

/// No size, and no sum of sizes, in a file is larger.
inline constexpr std::int64_t kMostBytes = std::int64_t{1} << 50;
inline constexpr std::int32_t kMostOps = 2'000'000;
inline constexpr std::int32_t kMostValues = 4'000'000;
inline constexpr double kMostSeconds = 1e6;

/// A place in a document. Every reader throws std::invalid_argument, naming the place.
class Node {
 public:
  using Words = std::initializer_list<std::string_view>;

  Node(const Json& json, std::string place) : json_(&json), place_(std::move(place)) {}

  [[noreturn]] void refuse(const std::string& reason) const;
  /// It is an object with no other keys, so that a misspelt one is not passed over.
  void allow_only(Words keys) const;
  [[nodiscard]] Node at(const char* key) const;
  /// A null counts as missing.
  [[nodiscard]] std::optional<Node> find(const char* key) const;
  /// Of a list.
  [[nodiscard]] std::int32_t length(std::int32_t least, std::int32_t most) const;
  [[nodiscard]] Node operator[](std::int32_t index) const;

  [[nodiscard]] double number(double least, double most) const;
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;
  /// Of one of `count` things.
  [[nodiscard]] std::int32_t index(std::int32_t count, const char* things) const;
  /// A number, or text such as "7.5 GiB"; a rate may end in "/s".
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] double bytes_per_second() const;
  [[nodiscard]] bool is_text() const { return json_->is_string(); }
  [[nodiscard]] std::string text() const;
  /// Returns which of the words it is.
  [[nodiscard]] int choice(Words words) const;

  // Of an object: the fallback, or zero, stands for a missing key.
  [[nodiscard]] bool flag(const char* key, bool fallback = false) const;
  [[nodiscard]] std::int64_t bytes(const char* key) const;
  [[nodiscard]] double seconds(const char* key) const;
  [[nodiscard]] std::string text(const char* key) const;
  [[nodiscard]] DeviceKind device_kind() const;

 private:
  const Json* json_;
  std::string place_;
};

/// Parses text that must be of this format, "graph" say, in a version up to `newest_version`.
Json parse_document(std::string_view text, std::string_view format, int newest_version);
/// An object with its format and version.
Json new_document(std::string_view format, int version);
/// One line for each key, and for each object in a list.
std::string to_text(const Json& document);
/// On one line. Bytes that are not UTF-8 are replaced.
std::string to_line(const Json& json);
const char* name_of(DeviceKind kind);

/// Calls `parse` with the file's text, and adds the file's name to what it throws.
template <typename Parse>
auto parse_file(const std::filesystem::path& path, const Parse& parse) {
  const std::string text = read_text_file(path);
  try {
    return parse(text);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(path.string() + ": " + error.what());
  }
}

}  // namespace ebbtide::planner

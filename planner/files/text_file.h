#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace ebbtide::planner {

inline constexpr std::int64_t kLargestFileBytes = std::int64_t{512} << 20;

/// Throws std::filesystem::filesystem_error, or std::invalid_argument if the file is too large.
std::string read_text_file(const std::filesystem::path& path);

/// The file has either its old contents or all of the new, whatever happens meanwhile. Throws
/// std::filesystem::filesystem_error.
void write_text_file(const std::filesystem::path& path, std::string_view text);

}  // namespace ebbtide::planner

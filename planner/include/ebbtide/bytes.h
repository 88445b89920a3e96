#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ebbtide {

/// Reads a size such as "7GiB", "7.5 GB", "8gb" or "1024". GB is 10^9 bytes and GiB is 2^30.
/// Throws std::invalid_argument for anything malformed or ambiguous ("7G", "1,5 GB").
std::int64_t parse_bytes(std::string_view text);

/// Writes a size for people to read: "512 B", "1.50 GiB".
std::string format_bytes(std::int64_t bytes);

}  // namespace ebbtide

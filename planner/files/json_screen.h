#pragma once

#include <string_view>

namespace ebbtide::planner {

/// Goes through the text without building anything. Throws std::invalid_argument, naming the
/// place, if it is not JSON, nests too deeply, repeats a key, or has too many items.
void screen_json(std::string_view text);

}  // namespace ebbtide::planner

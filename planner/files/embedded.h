#pragma once

#include <map>
#include <string_view>

namespace ebbtide::planner {

/// The files that were built into the program, by name: profiles and the report page's parts.
const std::map<std::string_view, std::string_view>& embedded_files();

}  // namespace ebbtide::planner

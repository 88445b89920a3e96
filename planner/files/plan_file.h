// docs/formats.md describes the format. Readers throw std::invalid_argument, naming the place.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "planner/saved_plan.h"

namespace ebbtide::planner {

SavedPlan parse_plan(std::string_view text);
SavedPlan load_plan(const std::filesystem::path& path);
std::string plan_text(const SavedPlan& saved);

}  // namespace ebbtide::planner

#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace ebbtide::planner {

/// As docs/reports.md gives them.
enum ExitCode : std::uint8_t { kFits = 0, kDoesNotFit = 1, kBadInput = 2, kFailed = 3 };

/// `ebbtide plan` and `ebbtide devices`, for the native program and for Python's. `arguments` are
/// those after the program's name. Never throws.
ExitCode run_command(const std::vector<std::string>& arguments, std::ostream& out,
                     std::ostream& err);

}  // namespace ebbtide::planner

#pragma once

#include <cstdint>
#include <string>

namespace ebbtide {

/// Overrides the planner for part of a model. No marked op is ever replayed.
enum class Mark : std::uint8_t {
  kNone,
  kNeverRecompute,
  /// What it saves for backward waits on the host, as far as host_budget allows.
  kOffload,
  /// What it saves for backward stays on the device.
  kKeep,
};

/// Marks every op that this thread runs during its lifetime. An inner mark replaces an outer one.
class MarkScope {
 public:
  explicit MarkScope(Mark mark);
  MarkScope(const MarkScope&) = delete;
  MarkScope& operator=(const MarkScope&) = delete;
  ~MarkScope();

 private:
  Mark outer_;
};

/// Marks all overloads of an op, such as "aten::addmm", for the whole process. kNone unmarks it.
/// Throws std::invalid_argument if there is no such op.
void mark(const std::string& op_name, Mark mark);

}  // namespace ebbtide

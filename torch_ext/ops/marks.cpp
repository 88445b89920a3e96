#include "torch_ext/ops/marks.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>

namespace ebbtide {
namespace {

thread_local Mark thread_mark = Mark::kNone;

struct OpMarks {
  std::mutex mutex;
  std::unordered_map<std::string, Mark> by_name;
};

std::atomic<bool> has_op_marks = false;

OpMarks& op_marks() {
  static auto* const marks = new OpMarks;
  return *marks;
}

}  // namespace

MarkScope::MarkScope(Mark mark) : outer_(std::exchange(thread_mark, mark)) {}

MarkScope::~MarkScope() {
  thread_mark = outer_;
}

void mark(const std::string& op_name, Mark mark) {
  const auto names = c10::Dispatcher::singleton().getAllOpNames();
  if (std::ranges::find(names, op_name, &c10::OperatorName::name) == names.end()) {
    throw std::invalid_argument("ebbtide: mark: there is no op \"" + op_name +
                                R"("; names look like "aten::addmm")");
  }
  OpMarks& marks = op_marks();
  const std::lock_guard lock(marks.mutex);
  marks.by_name.erase(op_name);
  if (mark != Mark::kNone) marks.by_name.emplace(op_name, mark);
  has_op_marks = !marks.by_name.empty();
}

Mark torch_ext::current_mark() {
  return thread_mark;
}

bool torch_ext::is_any_op_marked() {
  return has_op_marks;
}

Mark torch_ext::mark_of_op(const std::string& op_name) {
  if (!has_op_marks) return Mark::kNone;
  OpMarks& marks = op_marks();
  const std::lock_guard lock(marks.mutex);
  const auto found = marks.by_name.find(op_name);
  return found == marks.by_name.end() ? Mark::kNone : found->second;
}

}  // namespace ebbtide

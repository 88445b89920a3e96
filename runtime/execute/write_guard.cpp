#include "runtime/execute/write_guard.h"

#include <utility>

namespace ebbtide::runtime {

void WriteGuard::fingerprint(Value& value) {
  if (!value.fingerprint) value.fingerprint = device_.fingerprint(*value.buffer);
}

void WriteGuard::protect(Value& root) {
  fingerprint(root);
  if (root.backup || backup_bytes_ + root.bytes > backup_allowance_bytes_) return;
  backup_bytes_ += root.bytes;
  root.backup = device_.clone(*root.buffer);
}

bool WriteGuard::has_changed(Value& value) {
  if (value.recipe == nullptr && value.readers.empty()) return false;
  if (value.recipe != nullptr && value.buffer->is_exported()) return true;
  if (!value.fingerprint) return value.buffer->was_written();
  return *value.fingerprint != device_.fingerprint(*value.buffer);
}

Value& WriteGuard::verify(Value& value) {
  if (!value.is_with_program) return value;
  Value& current = has_changed(value) ? split(value) : value;
  residency_.set_bytes(current, current.buffer->bytes());
  return current;
}

Value& WriteGuard::split(Value& value) {
  recorder_.distrust(value);
  Value& changed = residency_.supersede(value, std::move(value.backup));
  recorder_.rename(value, changed);
  changed.is_held_by_plan = std::exchange(value.is_held_by_plan, false);
  residency_.update_hold(changed);
  changed.buffer->forget_writes();
  if (value.recipe == nullptr && !value.has_own_copy()) residency_.forfeit(value);
  return changed;
}

Value& WriteGuard::verify_for_good(Value& value) {
  Value& current = verify(value);
  current.backup.reset();
  return current;
}

}  // namespace ebbtide::runtime

#include "torch_ext/state/state_pager.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "runtime/support/scope_exit.h"
#include "torch_ext/support/host_language.h"
#include "torch_ext/support/storage_guards.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

// In ops that use state: how long a pointer is taken to be in use, and a new tensor to be wanted.
constexpr std::int64_t kRawTicks = 16;
constexpr std::int64_t kRecentTicks = 8;
constexpr std::size_t kMostUsesAhead = 512;

}  // namespace

void StatePager::Lease::pin_all() {
  for (const at::Tensor& operand : operands_) {
    const auto found =
        is_plain(operand) ? pager_.entries_.find(identity_of(operand)) : pager_.entries_.end();
    if (found == pager_.entries_.end()) continue;
    ++found->second->pins;
    pinned_.push_back(found->second);
  }
}

void StatePager::Lease::unpin_all() {
  for (const auto& entry : pinned_) {
    --entry->pins;
    if (entry->is_dirty() || !entry->is_on_device()) entry->after_op();
  }
}

void StatePager::Lease::fetch(std::size_t first, std::int64_t more_bytes) {
  if (pinned_.empty()) return;
  c10::SmallVector<Entry*, 4> entries;
  ++pager_.tick_;
  for (const at::Tensor& operand : operands_.slice(first)) {
    Entry* entry = is_plain(operand) ? pager_.find(identity_of(operand)) : nullptr;
    if (entry != nullptr && std::exchange(entry->used_tick, pager_.tick_) != pager_.tick_) {
      entries.push_back(entry);
    }
  }
  pager_.fetch(entries, more_bytes);
}

void StatePager::Lease::order_streams() {
  if (pinned_.empty()) return;
  ManagedDevice& device = pager_.around_->device;
  if (device.is_on_home_stream()) return;
  device.follow_home_stream();
  for (const auto& entry : pinned_) {
    entry->is_on_other_stream = true;
    if (entry->is_on_device()) device.hand_over(entry->device_storage());
  }
}

void StatePager::Lease::before_write(const at::Tensor& operand) {
  Entry* entry = is_plain(operand) ? pager_.find(identity_of(operand)) : nullptr;
  if (entry == nullptr) return;
  pager_.stay(*entry);
  entry->before_write();
  pager_.count(*entry);
  if (entry->kind >= StateKind::kWeight && operand.requires_grad())
    pager_.has_written_weight_ = true;
}

void StatePager::start(Surroundings surroundings) {
  around_ = std::make_unique<Surroundings>(std::move(surroundings));
  observer_.emplace();
  if (!kNoticesPointers && around_->device.is_accelerator()) host_language().report_pointers();
}

void StatePager::stop() {
  if (!around_) return;
  while (!entries_.empty()) erase(*entries_.begin()->second);
  window_bytes_ = around_->margin_bytes = 0;
  update_reservation();
  observer_.reset();
}

StatePager::Entry* StatePager::find(const void* identity) const {
  const auto found = entries_.find(identity);
  return found == entries_.end() ? nullptr : found->second.get();
}

bool StatePager::add(const c10::Storage& storage, StateKind kind,
                     const c10::VariableVersion& version, const void* weight) {
  Entry* entry = find(storage.unsafeGetStorageImpl());
  if (entry != nullptr && entry->is_lost() && entry->pins == 0)
    erase(*std::exchange(entry, nullptr));
  if (entry == nullptr) {
    if (!PagedStorage::is_possible(storage)) return false;
    const auto added = std::make_shared<Entry>(storage, version, around_->device);
    entry = entries_.emplace(added->identity(), added).first->second.get();
    entry->key = last_key_ += 2;
    entry->used_tick = tick_;
    // Another stream may be writing it still, and may own its memory.
    entry->is_on_other_stream = !around_->device.is_on_home_stream();
    around_->device.take_in(storage);
    for (Lease* lease = lease_; lease != nullptr; lease = lease->outer_) {
      const auto is_it = [&](const at::Tensor& operand) {
        return is_plain(operand) && identity_of(operand) == entry->identity();
      };
      if (std::ranges::none_of(lease->operands_, is_it)) continue;
      ++entry->pins;
      lease->pinned_.push_back(added);
    }
  }
  entry->kind = entry->kind >= StateKind::kWeight && kind >= StateKind::kWeight
                    ? kind
                    : std::max(entry->kind, kind);
  if (const Entry* owner = find(weight); owner != nullptr && entry->key != owner->key + 1) {
    by_key_.erase(entry->key);
    entry->key = owner->key + 1;
  }
  by_key_[entry->key] = entry;
  count(*entry);
  if (entry->is_on_device()) around_->device.charge(entry->device_storage());
  return true;
}

/// Call it after anything that may have moved the entry.
void StatePager::count(Entry& entry) {
  const std::int64_t bytes = entry.is_on_device() ? entry.bytes() : 0;
  if (bytes == entry.counted_bytes) return;
  device_bytes_ += bytes - std::exchange(entry.counted_bytes, bytes);
  if (bytes > 0) {
    on_device_.push_back(&entry);
  } else {
    std::erase(on_device_, &entry);
    stay(entry);
  }
  update_reservation();
}

std::int64_t StatePager::counted_bytes() const {
  return std::max(window_bytes_, device_bytes_ + claimed_bytes_);
}

void StatePager::update_reservation() {
  around_->device.set_reserved_bytes(counted_bytes() - device_bytes_ + around_->margin_bytes);
  if (std::exchange(last_counted_bytes_, counted_bytes()) != counted_bytes())
    around_->note_resize();
}

void StatePager::erase(Entry& entry) {
  entry.before_write();
  stay(entry);
  std::erase(on_device_, &entry);
  device_bytes_ -= std::exchange(entry.counted_bytes, 0);
  const auto keyed = by_key_.find(entry.key);
  if (keyed != by_key_.end() && keyed->second == &entry) by_key_.erase(keyed);
  entries_.erase(entry.identity());
  update_reservation();
}

void StatePager::remove(const void* identity) {
  if (Entry* entry = find(identity)) erase(*entry);
}

void StatePager::send_home(const void* identity) {
  Entry* entry = find(identity);
  if (entry == nullptr || entry->pins > 0 || entry->has_fixed_pointer()) return;
  if (entry->is_lost()) return erase(*entry);
  notice_raw_access(*entry);
  if (entry->is_on_device() && !entry->is_lent()) evict(*entry);
}

/// Frees what the program has dropped.
void StatePager::sweep() {
  for (std::size_t at = on_device_.size(); at-- > 0;) {
    if (on_device_[at]->pins == 0 && on_device_[at]->is_lost()) erase(*on_device_[at]);
  }
}

/// Returns whether its pointer has been taken.
bool StatePager::notice_raw_access(Entry& entry) {
  const bool is_pointer_taken = entry.notice_raw_access();
  count(entry);
  return is_pointer_taken;
}

void StatePager::note_alias(const at::Tensor& alias) {
  if (Entry* entry = find(identity_of(alias))) entry->note_alias(alias);
}

void StatePager::drop_weak_reference(const at::Tensor& alias) {
  if (Entry* entry = find(identity_of(alias))) entry->drop_weak_reference(alias);
}

bool StatePager::is_held_up() const {
  return std::ranges::any_of(on_device_,
                             [&](const Entry* entry) { return entry->raw_until_tick > tick_; });
}

/// An op on a tensor subclass runs others on what that wraps, which nothing here gets to see.
bool StatePager::is_in_opaque_op() const {
  for (const Lease* lease = lease_; lease != nullptr; lease = lease->outer_) {
    if (!std::ranges::all_of(lease->operands_, is_plain)) return true;
  }
  return false;
}

bool StatePager::is_free_to_move(Entry& entry) {
  if (notice_raw_access(entry) || entry.is_lent()) entry.raw_until_tick = tick_ + kRawTicks;
  return entry.raw_until_tick <= tick_;
}

/// Returns false if the copy has failed, which loses nothing.
template <typename Step>
bool StatePager::try_copy(Entry& entry, const Step& step) {
  try {
    const runtime::ScopeExit recount([&] { count(entry); });
    step();
    return true;
  } catch (const std::runtime_error& error) {
    if (!std::exchange(has_warned_of_copy_, true)) {
      around_->warn(std::string("a copy of a weight, a gradient or optimizer state failed, so it "
                                "is used where it lies: ") +
                    error.what());
    }
    return false;
  }
}

void StatePager::fetch(c10::ArrayRef<Entry*> entries, std::int64_t more_bytes) {
  sweep();
  std::int64_t missing_bytes = 0;
  for (Entry* entry : entries) {
    order_.note_use(entry->key);
    notice_raw_access(*entry);
    entry->raw_until_tick = 0;
    stay(*entry);
    if (!entry->is_on_device() && !entry->is_lent()) missing_bytes += entry->bytes();
  }
  evict_down_to(window_bytes_ - missing_bytes, true);
  {
    const std::int64_t outer_claim_bytes = claimed_bytes_;
    const runtime::ScopeExit end_claim([&] {
      claimed_bytes_ = outer_claim_bytes;
      update_reservation();
    });
    claimed_bytes_ += missing_bytes;
    update_reservation();
    const bool has_room =
        missing_bytes == 0 || counted_bytes() == window_bytes_ || around_->make_room(more_bytes);
    for (Entry* entry : entries) {
      if (!has_room || entry->is_on_device() || entry->is_lent() || entry->is_lost()) continue;
      claimed_bytes_ -= entry->bytes();
      start_fetch(*entry);
    }
  }
  // The next copies are queued first, so that the link stays busy while these are waited for.
  if (!is_cautious_) look_ahead();
  for (Entry* entry : entries) finish_fetch(*entry);
}

bool StatePager::start_fetch(Entry& entry) {
  ManagedDevice& device = around_->device;
  ++entry.pins;
  // The memory is counted once, as reserved or as allocated, also while it is being allocated.
  device_bytes_ += entry.bytes();
  update_reservation();
  c10::Storage target;
  {
    const runtime::ScopeExit undo([&] {
      --entry.pins;
      device_bytes_ -= entry.bytes();
      if (!target) update_reservation();
    });
    try {
      target = storage_of(*device.allocate(entry.bytes()));
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
  }
  const runtime::ScopeExit recount([&] { update_reservation(); });
  if (std::exchange(entry.is_on_other_stream, false)) device.synchronize();
  if (!try_copy(entry, [&] { entry.start_fetch(std::move(target), around_->transfer); }))
    return false;
  moved_bytes_ += entry.bytes();
  return true;
}

void StatePager::finish_fetch(Entry& entry) {
  if (entry.is_arriving()) try_copy(entry, [&] { entry.finish_fetch(); });
  if (is_cautious_ && entry.kind != StateKind::kFrozenWeight) entry.before_write();
}

/// Where the host is full, what is on the device gives up its own.
Home StatePager::find_home(const Entry& entry) {
  Home home = around_->homes.allocate(entry.bytes());
  for (const bool must_be_dirty : {true, false}) {
    for (Entry* other : on_device_) {
      if (home) return home;
      if (!other->has_home() || other->has_fixed_pointer() || other->is_arriving() ||
          other->is_leaving || (must_be_dirty && !other->is_dirty())) {
        continue;
      }
      other->give_up_home();
      home = around_->homes.allocate(entry.bytes());
    }
  }
  has_lacked_host_memory_ = has_lacked_host_memory_ || !home;
  return home;
}

/// Starts to write it back, if that is needed. Returns false if that cannot be done.
bool StatePager::start_leaving(Entry& entry) {
  if (entry.is_dirty()) {
    Home home = entry.has_home() ? nullptr : find_home(entry);
    if (!home && !entry.has_home()) return false;
    if (std::exchange(entry.is_on_other_stream, false)) around_->device.synchronize();
    if (!try_copy(entry, [&] { entry.start_write_back(std::move(home), around_->transfer); })) {
      return false;
    }
    moved_bytes_ += entry.bytes();
  }
  if (!std::exchange(entry.is_leaving, true)) leaving_.push_back(&entry);
  return true;
}

void StatePager::stay(Entry& entry) {
  if (std::exchange(entry.is_leaving, false)) std::erase(leaving_, &entry);
}

bool StatePager::evict(Entry& entry) {
  entry.wait_for_outside_ops();
  notice_raw_access(entry);
  if (entry.is_arriving()) entry.cancel_fetch();
  if (entry.is_on_device() &&
      !(start_leaving(entry) && try_copy(entry, [&] { entry.finish_write_back(); }) &&
        entry.leave())) {
    stay(entry);
    // Others get their turn.
    entry.raw_until_tick = tick_ + 1;
    return false;
  }
  count(entry);
  return true;
}

/// The lowest kind goes first, and of that, what is needed last. Unless it is urgent, what will
/// soon be needed stays, and so do the kinds that the window has room for.
StatePager::Entry* StatePager::pick_victim(bool is_urgent) {
  for (;;) {
    Entry* best = nullptr;
    std::tuple<bool, int, std::int64_t, std::int64_t> best_rank;
    for (Entry* entry : on_device_) {
      if (entry->pins > 0 || entry->is_leaving || entry->raw_until_tick > tick_) continue;
      const StateKind kind = std::min(entry->kind, StateKind::kWeight);
      const std::int64_t distance = order_.distance_to(entry->key);
      const bool is_wanted =
          entry->is_arriving() || entry->wanted_tick >= tick_ - 1 ||
          (distance == UseOrder::kNever && tick_ - entry->used_tick < kRecentTicks &&
           kind == StateKind::kOptimizer);
      if (!is_urgent && (is_wanted || kind > pipeline_.highest_moved)) continue;
      const std::tuple rank(!is_wanted && kind <= pipeline_.highest_moved, -static_cast<int>(kind),
                            distance, -entry->used_tick);
      if (best != nullptr && rank <= best_rank) continue;
      best = entry;
      best_rank = rank;
    }
    if (best == nullptr || (is_free_to_move(*best) && best->is_on_device())) return best;
  }
}

/// Unless it is urgent, only what has begun to leave goes. Returns whether that was enough.
bool StatePager::evict_down_to(std::int64_t bytes, bool is_urgent) {
  if (device_bytes_ > bytes && is_in_opaque_op()) return false;
  while (device_bytes_ > bytes) {
    Entry* victim = leaving_.empty() ? nullptr : leaving_.front();
    if (victim != nullptr && (victim->pins > 0 || !is_free_to_move(*victim))) {
      stay(*victim);
      continue;
    }
    if (victim == nullptr && is_urgent) victim = pick_victim(true);
    if (victim == nullptr) break;
    evict(*victim);
  }
  return device_bytes_ <= bytes;
}

void StatePager::look_ahead() {
  c10::SmallVector<StateKey, 8> wanted;
  std::int64_t ahead_bytes = 0;
  for (const StateKey key : order_.coming() | std::views::take(kMostUsesAhead)) {
    if (ahead_bytes >= pipeline_.depth_bytes) break;
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) continue;
    Entry& entry = *found->second;
    if (std::exchange(entry.wanted_tick, tick_) == tick_ || entry.pins > 0) continue;
    stay(entry);
    if (std::min(entry.kind, StateKind::kWeight) <= pipeline_.highest_moved ||
        !entry.is_on_device() || entry.is_arriving()) {
      ahead_bytes += entry.bytes();
    }
    if (!entry.is_on_device()) wanted.push_back(key);
  }
  for (const StateKey key : wanted) {
    // Allocating may have evicted, and so forgotten, any entry.
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) continue;
    Entry& entry = *found->second;
    if (entry.is_lost() || entry.is_lent() || !is_free_to_move(entry)) continue;
    if (!evict_down_to(window_bytes_ - entry.bytes(), false) || !start_fetch(entry)) break;
  }
  std::int64_t spare_bytes = window_bytes_ - device_bytes_;
  for (const Entry* entry : leaving_) spare_bytes += entry->bytes();
  while (spare_bytes < pipeline_.depth_bytes) {
    Entry* victim = pick_victim(false);
    if (victim == nullptr || !start_leaving(*victim)) break;
    spare_bytes += victim->bytes();
  }
}

void StatePager::set_window(std::int64_t bytes) {
  window_bytes_ = bytes;
  update_reservation();
  sweep();
  evict_down_to(window_bytes_ - claimed_bytes_, true);
}

void StatePager::trim() {
  set_window(window_bytes_);
  if (!is_cautious_) look_ahead();
}

std::int64_t StatePager::fetch_all(std::int64_t room_bytes) {
  std::vector<std::shared_ptr<Entry>> all;
  all.reserve(entries_.size());
  for (const auto& entry : entries_) all.push_back(entry.second);
  std::ranges::sort(all, std::greater(), [](const auto& entry) { return entry->kind; });
  for (const auto& entry : all) {
    ++entry->pins;
    notice_raw_access(*entry);
  }
  for (const auto& entry : all) {
    const bool is_due = !entry->is_on_device() && !entry->is_lost() && !entry->is_lent();
    if (is_due && entry->bytes() <= room_bytes && start_fetch(*entry)) room_bytes -= entry->bytes();
    finish_fetch(*entry);
  }
  for (const auto& entry : all) --entry->pins;
  return away_bytes();
}

std::int64_t StatePager::away_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [identity, entry] : entries_) {
    if (!entry->is_on_device() && !entry->is_lost()) bytes += entry->bytes();
  }
  return bytes;
}

void StatePager::expect_weights(c10::ArrayRef<const void*> identities) {
  if (has_round_) return;
  std::vector<StateKey> uses;
  for (const void* identity : identities) {
    if (const Entry* entry = find(identity)) uses.push_back(entry->key);
  }
  for (std::size_t at = uses.size(); at-- > 0;) uses.push_back(StateKey{uses[at]});
  order_.expect(std::move(uses));
}

void StatePager::begin_step() {
  if (std::exchange(has_written_weight_, false)) {
    order_.end_round();
    has_round_ = true;
  }
  moved_bytes_ = 0;
  has_lacked_host_memory_ = false;
  forget_pointers();
  for (const Entry* entry : on_device_) around_->device.charge(entry->device_storage());
}

void StatePager::forget_pointers() {
  std::vector<Entry*> all;
  all.reserve(entries_.size());
  for (const auto& entry : entries_) all.push_back(entry.second.get());
  for (Entry* entry : all) {
    if (entry->pins == 0 && entry->is_lost()) {
      erase(*entry);
      continue;
    }
    notice_raw_access(*entry);
    entry->raw_until_tick = 0;
  }
}

void StatePager::settle() {
  forget_pointers();
  for (Entry* entry : std::vector(on_device_)) {
    if (entry->is_arriving()) finish_fetch(*entry);
    try_copy(*entry, [&] { entry->finish_write_back(); });
  }
}

void StatePager::expect_raw_writes() {
  settle();
  for (Entry* entry : on_device_) {
    if (entry->kind == StateKind::kFrozenWeight) continue;
    stay(*entry);
    entry->before_write();
  }
}

}  // namespace ebbtide::torch_ext

#include "torch_ext/step/thread_state.h"

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch_ext/support/calling_thread.h"
#include "torch_ext/support/fork_count.h"
#include "torch_ext/support/per_thread.h"
#include "torch_ext/support/torch_internals.h"

namespace ebbtide::torch_ext {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<std::uint64_t, std::weak_ptr<ThreadState>> by_thread;
  /// Of threads that have ended.
  std::vector<std::shared_ptr<void>> left_behind;
};

/// Never destroyed, and made anew in a forked child.
Registry& registry() {
  static Registry* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Registry; });
    return new Registry;
  }();
  return *instance;
}

struct Slots {
  int forks = fork_count();
  std::shared_ptr<ThreadState> own;
  std::shared_ptr<ThreadState> borrowed;
  std::uint64_t borrowed_from = 0;
};

Slots& slots() {
  Slots& instance = PerThread<Slots>::find_or_make();
  if (instance.forks != fork_count()) {
    // Leaked on purpose: another thread may have held its lock at the fork.
    static_cast<void>(new std::shared_ptr<ThreadState>(std::move(instance.own)));  // NOLINT
    instance.borrowed_from = 0;
    instance.forks = fork_count();
  }
  return instance;
}

bool is_capturing() {
  return c10::impl::tls_is_dispatch_key_included(kCaptureKey);
}

std::shared_ptr<ThreadState> state_of_thread(std::uint64_t thread_id) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().by_thread.find(thread_id);
  return found == registry().by_thread.end() ? nullptr : found->second.lock();
}

}  // namespace

ThreadState::~ThreadState() {
  const std::lock_guard lock(registry().mutex);
  for (std::shared_ptr<Session>& session : sessions_) {
    registry().left_behind.push_back(std::move(session));
  }
}

void ThreadState::leave_behind(std::unique_ptr<OpenScope> scope) {
  const std::lock_guard lock(registry().mutex);
  registry().left_behind.emplace_back(std::move(scope));
}

void ThreadState::release_left_behind() {
  std::vector<std::shared_ptr<void>> released_after_the_lock;
  const std::lock_guard lock(registry().mutex);
  released_after_the_lock.swap(registry().left_behind);
}

ThreadState* ThreadState::find() {
  if (CallingThread::is_working_for_another()) return nullptr;
  if (PerThread<Slots>::find() == nullptr && !is_capturing()) return nullptr;
  Slots& here = slots();
  if (here.own && here.own->is_busy()) return here.own.get();
  // Backward hands its caller's key set to the device thread, but nothing else of ours.
  if (!is_capturing() || !is_in_backward()) return here.own.get();
  // A node that was made in backward names this thread, and belongs to the graph it last ran.
  const std::optional<std::uint64_t> owner = forward_thread_id();
  if (owner && *owner != this_thread_id() && *owner != here.borrowed_from) {
    if (auto state = state_of_thread(*owner)) {
      here.borrowed = std::move(state);
      here.borrowed_from = *owner;
    }
  }
  return here.borrowed_from != 0 ? here.borrowed.get() : here.own.get();
}

ThreadState& ThreadState::find_or_make() {
  if (ThreadState* found = find()) return *found;
  Slots& here = slots();
  here.own = std::make_shared<ThreadState>();
  const std::lock_guard lock(registry().mutex);
  std::erase_if(registry().by_thread, [](const auto& entry) { return entry.second.expired(); });
  registry().by_thread[this_thread_id()] = here.own;
  return *here.own;
}

std::shared_ptr<Session> ThreadState::session_in_step() {
  ThreadState* thread = find();
  if (thread == nullptr) return nullptr;
  const Sessions sessions = thread->settle();
  return !sessions.empty() && sessions.back()->is_in_step() ? sessions.back() : nullptr;
}

ThreadState::Sessions ThreadState::settle() {
  std::unique_lock lock(mutex_);
  Sessions sessions;
  for (const auto& session : sessions_) sessions.push_back(session);
  lock.unlock();
  const auto is_done = [](const auto& session) { return !session->is_active(); };
  for (const auto& session : sessions) session->settle();
  if (std::ranges::none_of(sessions, is_done)) return sessions;
  lock.lock();
  sessions_.erase(std::remove_if(sessions_.begin(), sessions_.end(), is_done), sessions_.end());
  newest_ = sessions_.empty() ? nullptr : sessions_.back().get();
  // The last reference to a session must not go under the lock.
  const Sessions done = std::exchange(sessions, sessions_);
  lock.unlock();
  return sessions;
}

void ThreadState::make_current(const std::shared_ptr<Session>& session) {
  if (newest_ == session.get()) return;
  const std::lock_guard lock(mutex_);
  newest_ = session.get();
  sessions_.erase(std::remove(sessions_.begin(), sessions_.end(), session), sessions_.end());
  sessions_.push_back(session);
}

bool ThreadState::evict_for(const Session* asker, std::int64_t bytes) {
  // On the CPU each session has an account of its own.
  if (asker == nullptr || asker->device().torch_device().is_cpu()) return false;
  std::unique_lock lock(mutex_);
  const Sessions sessions = sessions_;
  lock.unlock();
  return std::ranges::any_of(sessions, [&](const auto& other) {
    if (other->device().torch_device() != asker->device().torch_device()) return false;
    const Session::Lock other_lock(*other, std::try_to_lock);
    return other_lock.is_outermost() && other->engine().evict(bytes);
  });
}

}  // namespace ebbtide::torch_ext

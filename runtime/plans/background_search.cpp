#include "runtime/plans/background_search.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "runtime/support/scope_exit.h"

namespace ebbtide::runtime {
namespace {

/// A program may exit without destroying its runtime. No search may then run on while the
/// libraries that it uses are torn down.
struct Searches {
  std::stop_source exit;
  std::atomic<int> running = 0;
};

/// Never destroyed, and made anew in a forked child, which has none of the parent's threads.
Searches& searches() {
  static Searches* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Searches; });
    std::atexit([] {
      instance->exit.request_stop();
      while (const int running = instance->running) instance->running.wait(running);
    });
    return new Searches;
  }();
  return *instance;
}

}  // namespace

BackgroundSearch::BackgroundSearch(PlanRequest request) {
  std::packaged_task<PlanAnswer(std::stop_token)> search(
      [this, request = std::move(request)](const std::stop_token& own_stop) mutable {
        Searches& all = searches();
        ++all.running;
        const ScopeExit done([&] {
          seconds_ = running_.seconds();
          --all.running;
          all.running.notify_all();
        });
        std::stop_source stop;
        const auto pass_on = [&] { stop.request_stop(); };
        const std::stop_callback when_destroyed(own_stop, pass_on);
        const std::stop_callback at_exit(all.exit.get_token(), pass_on);
        if (stop.stop_requested()) return PlanAnswer();
        return search_for_plan(std::move(request), stop.get_token());
      });
  searches();
  answer_ = search.get_future();
  thread_ = std::jthread(std::move(search));
}

bool BackgroundSearch::wait_for(double seconds) const {
  return answer_.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
}

}  // namespace ebbtide::runtime

#include "cuda/stall_clock.h"

#include <utility>

namespace ebbtide::cuda {
namespace {

constexpr std::int64_t kMostPeriods = 4;

bool has_happened(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
  return status == cudaSuccess;
}

}  // namespace

void StallClock::time(cudaStream_t compute, const std::function<void()>& hold_up) {
  collect_finished();
  if (spare_.empty()) {
    // GCC 11 would leak the first if the second threw inside the braces.
    Event first = make_event(cudaEventDefault);
    Event second = make_event(cudaEventDefault);
    spare_.push_back({std::move(first), std::move(second)});
  }
  record(spare_.back().start, compute);
  hold_up();
  record(spare_.back().end, compute);
  spare_.back().period = period_;
  pending_.push_back(std::move(spare_.back()));
  spare_.pop_back();
}

double StallClock::seconds() {
  while (!pending_.empty()) collect_oldest();
  return collected_period_ == period_ ? seconds_ : 0;
}

double StallClock::settled_seconds() {
  collect_finished();
  const bool is_last_over = pending_.empty() || pending_.front().period != collected_period_;
  return is_last_over ? seconds_ : settled_seconds_;
}

void StallClock::reset() {
  // However far the host runs ahead, the events stay few.
  for (; !pending_.empty() && pending_.front().period < period_ - kMostPeriods;
       pending_.pop_front()) {
    spare_.push_back(std::move(pending_.front()));
  }
  ++period_;
}

void StallClock::collect_finished() {
  while (!pending_.empty() && has_happened(pending_.front().end)) collect_oldest();
}

void StallClock::collect_oldest() {
  if (std::exchange(collected_period_, pending_.front().period) != pending_.front().period) {
    settled_seconds_ = std::exchange(seconds_, 0);
  }
  seconds_ += seconds_between(pending_.front().start, pending_.front().end);
  spare_.push_back(std::move(pending_.front()));
  pending_.pop_front();
}

}  // namespace ebbtide::cuda

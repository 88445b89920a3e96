#include "cuda/stall_clock.h"

#include <utility>

namespace ebbtide::cuda {
namespace {

bool has_happened(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
  return status == cudaSuccess;
}

}  // namespace

void StallClock::time(cudaStream_t compute, const std::function<void()>& hold_up) {
  while (!pending_.empty() && has_happened(pending_.front().end)) collect_oldest();
  if (spare_.empty())
    spare_.push_back({make_event(cudaEventDefault), make_event(cudaEventDefault)});
  record(spare_.back().start, compute);
  hold_up();
  record(spare_.back().end, compute);
  pending_.push_back(std::move(spare_.back()));
  spare_.pop_back();
}

double StallClock::seconds() {
  while (!pending_.empty()) collect_oldest();
  return seconds_;
}

void StallClock::reset() {
  for (Wait& wait : pending_) spare_.push_back(std::move(wait));
  pending_.clear();
  seconds_ = 0;
}

void StallClock::collect_oldest() {
  seconds_ += seconds_between(pending_.front().start, pending_.front().end);
  spare_.push_back(std::move(pending_.front()));
  pending_.pop_front();
}

}  // namespace ebbtide::cuda

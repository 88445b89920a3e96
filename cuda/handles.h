// Checked calls and owning handles for the CUDA runtime. Teardown never throws: at exit the
// runtime may be gone already, and then there is nothing left to release.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/runtime_calls.h"

namespace ebbtide::cuda {

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  // Clears the error, so that the next call is not blamed for it.
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status));
}

template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const noexcept {
    if (kRelease(handle) != cudaSuccess) static_cast<void>(cudaGetLastError());
  }
};

using Stream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Releaser<cudaStreamDestroy>>;
using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Releaser<cudaEventDestroy>>;
using PinnedMemory = std::unique_ptr<void, Releaser<cudaFreeHost>>;
using DeviceMemory = std::unique_ptr<void, Releaser<cudaFree>>;

/// It does not synchronise with the legacy default stream, where compute usually runs.
inline Stream make_side_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return Stream(stream);
}

inline Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags");
  return Event(event);
}

inline void record(const Event& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "cudaEventRecord");
}

/// Waits for the event's latest recording as of now; it may be recorded again at once.
inline void wait_for(const Event& event, cudaStream_t waiter) {
  check(cudaStreamWaitEvent(waiter, event.get(), 0), "cudaStreamWaitEvent");
}

/// Blocks until both timed events have happened.
inline double seconds_between(const Event& start, const Event& end) {
  check(cudaEventSynchronize(end.get()), "cudaEventSynchronize");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
  return milliseconds / 1e3;
}

}  // namespace ebbtide::cuda

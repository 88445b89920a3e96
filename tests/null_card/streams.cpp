// Streams, events and graph capture.
#include <cuda_runtime_api.h>

#include <algorithm>

#include "tests/null_card/card.h"

namespace ebbtide::null_card {
namespace {

struct Event {
  double seconds = 0;
};

cudaError_t status_at(double done_seconds) {
  return done_seconds > Card::host_seconds() ? cudaErrorNotReady : cudaSuccess;
}

/// Nothing looks into a captured graph, so one address serves for all.
template <typename Handle>
Handle any_handle() {
  static char nothing = 0;
  return reinterpret_cast<Handle>(&nothing);
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  create<char>(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Call()->stream_seconds.erase(stream);
  destroy<char>(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Call card;
  card->wait_until(card->ready_seconds(stream));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Call()->wait_for_all();
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return status_at(Call()->ready_seconds(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Call card;
  double& seconds = card->ready_seconds(stream);
  seconds = std::max(seconds, as<Event>(event).seconds);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  create<Event>(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Call card;
  destroy<Event>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call card;
  as<Event>(event).seconds = card->ready_seconds(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call card;
  return status_at(as<Event>(event).seconds);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Call card;
  const double seconds = as<Event>(event).seconds;
  if (status_at(seconds) != cudaSuccess) card->wait_until(seconds);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Call card;
  *milliseconds = 1e3 * (as<Event>(end).seconds - as<Event>(start).seconds);
  return cudaSuccess;
}

// A stream knows that it is being captured. Its kernels take their time all the same, and a replay
// of the graph takes none.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  Call()->capturing_streams.insert(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Call()->capturing_streams.erase(stream);
  *graph = any_handle<cudaGraph_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_capturing = Call(0)->capturing_streams.contains(stream);
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* /*count*/) {
  if (id != nullptr) *id = reinterpret_cast<std::uintptr_t>(stream);
  if (graph != nullptr) *graph = any_handle<cudaGraph_t>();
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t /*graph*/, cudaGraphNode_t* /*nodes*/,
                              std::size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t /*graph*/,
                                          unsigned long long /*flags*/) {
  *executable = any_handle<cudaGraphExec_t>();
  return cudaSuccess;
}

}  // extern "C"

}  // namespace ebbtide::null_card

#include "tests/null_card/card.h"

#include <algorithm>
#include <ctime>

namespace ebbtide::null_card {
namespace {

struct HostThread {
  double seconds = 0;
  /// As its last call returned; negative before the first.
  double processor_seconds = -1;
  bool launches_kernels = false;
};

thread_local HostThread host_thread;

double processor_seconds() {
  if (settings().host_time_scale == 0) return 0;
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return settings().host_time_scale * (now.tv_sec + now.tv_nsec * 1e-9);
}

/// Never destroyed: torch frees tensors up to the very end of the process.
Card& the_card() {
  static auto* const card = new Card;
  return *card;
}

}  // namespace

double& Card::host_seconds() {
  return host_thread.seconds;
}

double& Card::ready_seconds(cudaStream_t stream) {
  double& seconds = stream_seconds[stream];
  return seconds = std::max(seconds, host_seconds());
}

void Card::run(cudaStream_t stream, double seconds) {
  host_thread.launches_kernels = true;
  ready_seconds(stream) += seconds;
  count("kernel_seconds", seconds);
}

double Card::kernel_seconds(double arithmetic_seconds, std::span<const Operand> operands) {
  double card_bytes = 0;
  double host_bytes = 0;
  for (const Operand& operand : operands) {
    (addresses.place_of(operand.data) == Place::kCard ? card_bytes : host_bytes) += operand.bytes;
  }
  count("read_in_place_bytes", host_bytes);
  return std::max(arithmetic_seconds, card_bytes / settings().memory_bytes_per_second) +
         host_bytes / settings().link_bytes_per_second;
}

void Card::wait_until(double seconds) {
  host_seconds() = std::max(host_seconds(), seconds) + kWakeSeconds;
  count("waits");
}

void Card::wait_for_all() {
  double last_seconds = 0;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): a maximum.
  for (const auto& entry : stream_seconds) last_seconds = std::max(last_seconds, entry.second);
  wait_until(last_seconds);
}

Call::Call(double seconds) : card_(the_card()), lock_(card_.mutex_) {
  if (host_thread.processor_seconds >= 0) {
    seconds += processor_seconds() - host_thread.processor_seconds;
  }
  host_thread.seconds = std::max(host_thread.seconds, card_.launchers_seconds_) + seconds;
  if (host_thread.launches_kernels) card_.count("host_seconds", seconds);
}

Call::~Call() {
  if (host_thread.launches_kernels) card_.launchers_seconds_ = host_thread.seconds;
  host_thread.processor_seconds = processor_seconds();
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

}  // namespace ebbtide::null_card

// A CUDA card that computes nothing. It keeps clocks and counts calls; see docs/null-card.md.
#pragma once

#include <driver_types.h>

#include <array>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>

#include "tests/null_card/address_space.h"
#include "tests/null_card/settings.h"

namespace ebbtide::null_card {

/// A tensor that a kernel reads or writes once.
struct Operand {
  const void* data;
  std::size_t bytes;
};

/// All that the stand-ins share. Reach it through a Call.
class Card {
 public:
  void count(const char* name, double amount = 1) { counts[name] += amount; }

  /// The calling thread's clock.
  static double& host_seconds();
  /// When the stream will have done all that it has been given; never before now.
  double& ready_seconds(cudaStream_t stream);
  /// Gives the stream a kernel that takes this long.
  void run(cudaStream_t stream, double seconds);
  /// The longer of a kernel's arithmetic and one pass over its operands. Those that are not on the
  /// card are read over the link.
  double kernel_seconds(double arithmetic_seconds, std::span<const Operand> operands);
  /// The calling thread waits for the card.
  void wait_until(double seconds);
  void wait_for_all();

  AddressSpace addresses;
  std::size_t used_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::unordered_map<cudaStream_t, double> stream_seconds;
  std::array<double, 2> copy_engine_seconds{};
  std::set<cudaStream_t> capturing_streams;
  std::map<std::string, double, std::less<>> counts;

 private:
  friend class Call;

  std::recursive_mutex mutex_;
  /// The latest clock of the threads that have launched kernels.
  double launchers_seconds_ = 0;
};

/// One call into the card. It holds the card's lock, and moves the thread's clock on by `seconds`
/// and by the processor time that the thread has used since its last call.
///
/// The card cannot see threads wait for each other. So every thread keeps up with those that launch
/// kernels, which take turns, as the caller of backward and autograd's thread do. A thread that
/// only pins or copies delays no other.
class Call {
 public:
  explicit Call(double seconds = kCallSeconds);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  Card* operator->() const { return &card_; }

 private:
  Card& card_;
  std::lock_guard<std::recursive_mutex> lock_;
};

/// What cudaGetLastError will return to this thread.
cudaError_t& last_error();

/// A stand-in for a handle or a descriptor of one of NVIDIA's libraries, whose types are opaque.
template <typename StandIn>
StandIn& as(const void* handle) {
  return *static_cast<StandIn*>(const_cast<void*>(handle));
}

template <typename StandIn, typename Handle>
void create(Handle* handle, StandIn value = {}) {
  *handle = reinterpret_cast<Handle>(new StandIn(std::move(value)));
}

template <typename StandIn>
void destroy(const void* handle) {
  delete static_cast<const StandIn*>(handle);
}

}  // namespace ebbtide::null_card

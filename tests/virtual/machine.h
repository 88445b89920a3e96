// A GPU's streams, events and memory, in host memory and on a clock of its own. The double of the
// CUDA runtime and the torch device both stand on it, as the real ones stand on one driver.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <mutex>
#include <string_view>

#include "tests/virtual/race_detector.h"

namespace ebbtide::virtual_device {

inline constexpr int kDeviceCount = 2;

/// What tests may vary. Numbers are all doubles, so that Python can set them by name.
struct Behaviour {
  double capacity_bytes = 1 << 30;
  /// What stands for a mebibyte in the sizes of the allocator's segments. A multiple of 512.
  double mebibyte_bytes = 1 << 16;
  double pin_limit_bytes = 1e12;
  double link_bytes_per_second = 12e9;
  double copy_engines = 2;
  /// What a convolution's best engine takes, and the one other engine, whose bits differ.
  double convolution_workspace_bytes = 0;
  double fallback_workspace_bytes = 0;
  /// Copies move their bytes only when something is ordered after them; otherwise at once.
  bool runs_copies_late = true;
  /// No event is over until the host has waited for it; otherwise each is as soon as it is asked.
  bool host_runs_ahead = true;
  /// Past its capacity it takes host memory and says nothing, as drivers on Windows do.
  bool spills = false;
  bool keeps_timeline = false;
  /// Each asynchronous copy from the host delivers one wrong byte, in its middle.
  bool corrupts_copies = false;
  /// These count down, and strike once, at zero.
  double waits_before_omission = -1;
  double calls_before_failure = -1;
  double allocations_before_failure = -1;
  /// Every wait of this kind is left out: "waiter<source", by the streams' names, or a caller's.
  std::string omitted_waits;
  /// Every call of this CUDA function fails.
  std::string failing_call;
  /// Each run of this op gives slightly other bits throughout its first floating-point result.
  std::string unrepeatable_op;
  /// Each run of this op runs out of memory.
  std::string op_without_memory;
  /// A sum over rows of at least this many elements gives other bits for each number of rows.
  double uneven_sum_width = 1e18;
  std::map<std::string, double> seconds_by_op;
};

/// Counts a countdown of Behaviour down, and returns whether it strikes now.
inline bool strikes(double& countdown) {
  if (countdown < 0) return false;
  return countdown-- == 0;
}

struct Stream {
  int id = 0;
  int device = 0;
  std::string name;
  /// It waits for the legacy default stream, and is waited for by it.
  bool is_blocking = false;
  bool is_capturing = false;
  Clock clock;
  double ready_seconds = 0;
};

struct Event {
  int device = 0;
  bool is_timed = false;
  /// Null until it is recorded.
  const Stream* source = nullptr;
  Clock clock;
  Epoch epoch;
  double at_seconds = 0;
};

struct Work {
  enum class Unit : std::uint8_t { kCompute, kCopyOut, kCopyIn };

  std::string label;
  std::vector<Memory> reads;
  std::vector<Memory> writes;
  double seconds = 0;
  Unit unit = Unit::kCompute;
  /// Compute runs at once, since torch needs its results' shapes. A copy may be put off.
  std::function<void()> run = [] {};
};

/// Not thread-safe: hold `mutex`.
class Machine {
 public:
  /// Never destroyed.
  static Machine& get();
  /// This thread's device; -1 if it has never had one.
  static int& bound_device();

  /// Whether this thread is in CUDA's relaxed capture mode.
  static bool& ignores_captures();
  /// Before a call that CUDA forbids while any stream captures, unless the thread ignores captures.
  void note_unsafe_call(std::string_view name);

  Stream& default_stream(int device) { return streams_[device]; }
  Stream& stream(int id) { return streams_.at(id); }
  Stream& new_stream(int device, std::string name, bool is_blocking);

  void submit(Stream& stream, Work work);
  /// Runs the copies that the stream's next work is ordered after.
  void catch_up(Stream& stream);
  void record(Event& event, Stream& stream);
  void wait(Stream& waiter, const Event& event, const std::string& caller = "");
  bool query(const Event& event);
  void synchronize(const Event& event);
  void synchronize(Stream& stream);
  void synchronize_device(int device);
  /// Finishes all work. Clocks then start empty, so that a test does not pay for earlier streams.
  void forget_order();

  /// Null if the device is full.
  std::byte* allocate(int device, std::int64_t bytes);
  void free(void* start);
  /// For memory whose addresses the caller has; negative gives it back. False if there is none.
  bool claim(int device, std::int64_t bytes);
  [[nodiscard]] std::int64_t free_bytes(int device) const;

  std::recursive_mutex mutex;
  Behaviour behaviour;
  /// What has happened, by name: "synchronizations", "waits", "range <name>" and so on.
  std::map<std::string, double> counts;
  /// Races and misuses. A test ends by asserting that there are none.
  std::vector<std::string> faults;
  /// A line for each piece of work: its start and end in seconds, and its label.
  std::string timeline;

 private:
  struct LateCopy {
    Epoch epoch;
    std::function<void()> run;
  };
  struct Allocation {
    int device;
    std::int64_t bytes;
  };

  Machine();
  void follow_implicit_order(Stream& stream);
  void run_copies_before(const Clock& clock);
  void observe(const Event& event);
  void add_to_timeline(const Work& work, double end_seconds);

  std::deque<Stream> streams_;
  std::vector<const Stream*> blocking_streams_;
  Clock host_clock_;
  double host_seconds_ = 0;
  std::array<double, 2> engine_free_seconds_{};
  RaceDetector races_;
  std::vector<LateCopy> late_copies_;
  std::map<void*, Allocation> allocations_;
  std::array<std::int64_t, kDeviceCount> used_bytes_{};
};

}  // namespace ebbtide::virtual_device

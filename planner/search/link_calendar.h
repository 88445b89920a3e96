#pragma once

#include <cstdint>
#include <vector>

#include "planner/graph.h"

namespace ebbtide::planner {

/// A coarse diary of when the two copy lanes are busy, on the plain step's clock. Bookings are
/// independent, so that the search can undo one; the simulator has the last word on time.
class LinkCalendar {
 public:
  struct Booking {
    std::int32_t slot;
    double seconds;
  };
  struct Outcome {
    /// Copy out: the first stage that no longer holds the source. Fetch: where it starts.
    OpId stage;
    /// The part of the copy that found no free time.
    double stall_seconds;
  };

  explicit LinkCalendar(const Graph& graph);

  /// Books the earliest free time between the starts of the two stages.
  Outcome book_copy_out(OpId earliest, OpId deadline, double seconds, std::vector<Booking>& made);
  /// Books the latest free time between the starts of the two stages.
  Outcome book_fetch(OpId earliest, OpId deadline, double seconds, std::vector<Booking>& made);

  void cancel(const std::vector<Booking>& bookings);
  void reinstate(const std::vector<Booking>& bookings);

 private:
  static constexpr std::int32_t kSlotsPerLane = 256;

  /// Books forwards in time; returns when the copy ends and leaves the rest in `seconds`.
  double book(std::int32_t lane, double from, double until, double& seconds,
              std::vector<Booking>& made);

  std::vector<double> stage_start_seconds_;
  double slot_seconds_;
  std::vector<double> busy_seconds_;
};

}  // namespace ebbtide::planner

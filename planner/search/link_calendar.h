#pragma once

#include <cstdint>
#include <vector>

#include "planner/graph.h"
#include "planner/search/moment.h"

namespace ebbtide::planner {

/// A coarse record of when the two copy lanes are busy, on a clock without stalls. Bookings are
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

  /// `replay_seconds` is the time that the replays of each stage take.
  LinkCalendar(const Graph& graph, const std::vector<double>& replay_seconds);

  /// Books the earliest free time between the starts of the two stages.
  Outcome book_copy_out(OpId earliest, OpId deadline, double seconds, std::vector<Booking>& made);
  /// Books the latest free time between the program's op at `earliest` and the use.
  Outcome book_fetch(OpId earliest, Moment use, double seconds, std::vector<Booking>& made);

  void cancel(const std::vector<Booking>& bookings);
  void reinstate(const std::vector<Booking>& bookings);

 private:
  static constexpr std::int32_t kSlotsPerLane = 256;

  /// Books forwards in time; returns when the copy ends and leaves the rest in `seconds`.
  double book(std::int32_t lane, double from, double until, double& seconds,
              std::vector<Booking>& made);

  std::vector<double> stage_start_seconds_;
  /// When the program's own op starts in each stage, after the replays.
  std::vector<double> op_start_seconds_;
  double slot_seconds_;
  std::vector<double> busy_seconds_;
};

}  // namespace ebbtide::planner

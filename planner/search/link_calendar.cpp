#include "planner/search/link_calendar.h"

#include <algorithm>

namespace ebbtide::planner {

LinkCalendar::LinkCalendar(const Graph& graph, const std::vector<double>& replay_seconds)
    : stage_start_seconds_(1, 0.0), busy_seconds_(std::size_t{2} * kSlotsPerLane, 0.0) {
  for (OpId op = 0; op < graph.op_count(); ++op) {
    op_start_seconds_.push_back(stage_start_seconds_.back() + replay_seconds[op]);
    stage_start_seconds_.push_back(op_start_seconds_.back() + graph.ops[op].seconds);
  }
  slot_seconds_ = std::max(stage_start_seconds_.back(), 1e-9) / kSlotsPerLane;
}

double LinkCalendar::book(std::int32_t lane, double from, double until, double& seconds,
                          std::vector<Booking>& made) {
  double done_at = from;
  for (auto slot = static_cast<std::int32_t>(from / slot_seconds_);
       slot < kSlotsPerLane && slot * slot_seconds_ < until && seconds > 0; ++slot) {
    double& busy = busy_seconds_[lane * kSlotsPerLane + slot];
    const double slot_start = slot * slot_seconds_;
    const double start = std::max(from, slot_start + busy);
    const double taken = std::min(seconds, std::min(until, slot_start + slot_seconds_) - start);
    if (taken <= 0) continue;
    busy += taken;
    seconds -= taken;
    done_at = start + taken;
    made.push_back({lane * kSlotsPerLane + slot, taken});
  }
  return seconds > 0 ? until : done_at;
}

LinkCalendar::Outcome LinkCalendar::book_copy_out(OpId earliest, OpId deadline, double seconds,
                                                  std::vector<Booking>& made) {
  const auto& starts = stage_start_seconds_;
  const double done_at = book(0, starts[earliest], starts[deadline], seconds, made);
  const auto stage =
      std::lower_bound(starts.begin() + earliest, starts.begin() + deadline, done_at);
  return {static_cast<OpId>(stage - starts.begin()), seconds};
}

LinkCalendar::Outcome LinkCalendar::book_fetch(OpId earliest, Moment use, double seconds,
                                               std::vector<Booking>& made) {
  const OpId deadline = stage_of(use);
  const auto& starts = op_start_seconds_;
  // A replay's place within its stage is not known here, so it is taken to be the first.
  const double due = op_of(use) == deadline ? starts[deadline] : stage_start_seconds_[deadline];
  // This lane's clock runs backwards from the end of the step.
  const double end = stage_start_seconds_.back();
  const double unbooked_seconds = seconds;
  const double start_at = end - book(1, end - due, end - starts[earliest], seconds, made);
  if (seconds == unbooked_seconds) return {deadline, seconds};
  const auto after =
      std::upper_bound(starts.begin() + earliest + 1, starts.begin() + deadline + 1, start_at);
  return {static_cast<OpId>(after - starts.begin()) - 1, seconds};
}

void LinkCalendar::cancel(const std::vector<Booking>& bookings) {
  for (const Booking& booking : bookings) busy_seconds_[booking.slot] -= booking.seconds;
}

void LinkCalendar::reinstate(const std::vector<Booking>& bookings) {
  for (const Booking& booking : bookings) busy_seconds_[booking.slot] += booking.seconds;
}

}  // namespace ebbtide::planner

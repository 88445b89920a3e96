#pragma once

#include <stop_token>
#include <vector>

#include "planner/plan.h"
#include "planner/search/history.h"
#include "planner/search/link_calendar.h"
#include "planner/search/timeline.h"

namespace ebbtide::planner {

/// All histories, with the memory and time that they cost. A trial is: edit(), any number of
/// times; score(); then accept() or reject(). Its cost follows the edits, not the graph.
class Schedule {
 public:
  struct Score {
    /// On top of the plain step.
    double seconds = 0;
    /// Timeline::overflow() of the device.
    double overflow = 0;
    bool fits_host = true;
  };

  /// Starts from the plain step. The problem must outlive the schedule. After Stopped has been
  /// thrown, the schedule is fit only to be destroyed.
  explicit Schedule(const Problem& problem, std::stop_token stop = {});

  [[nodiscard]] const Problem& problem() const { return *problem_; }
  [[nodiscard]] const std::stop_token& stop() const { return stop_; }
  [[nodiscard]] const History& history(ValueId id) const { return histories_[id]; }
  [[nodiscard]] const Timeline& device() const { return device_; }

  /// Rises about as time is spent, but the same on every machine.
  [[nodiscard]] std::int64_t work() const { return work_; }
  void add_work(std::int64_t work) { work_ += work; }

  History& edit(ValueId id);
  Score score();
  void accept();
  void reject();

  /// Books all copies again, on a clock that includes the present replays: they too hide copies.
  /// No trial may be open. It changes the score.
  void retime_copies();

  /// Remembers the accepted histories, at a cost that follows the changes since the last time.
  void bookmark();
  [[nodiscard]] const std::vector<History>& bookmarked() const { return bookmarked_; }

 private:
  /// Everything that one value's history adds to the totals.
  struct Footprint {
    std::vector<Interval> device;
    std::vector<Interval> host;
    std::vector<LinkCalendar::Booking> bookings;
    double seconds = 0;
  };
  struct Original {
    ValueId id = kNone;
    History history;
    Footprint footprint;
  };

  void lay_out(ValueId id, Footprint& footprint);
  [[nodiscard]] bool pays_for_replay(ValueId id, Moment end) const;
  void lay_out_replay(ValueId id, Moment end, Footprint& footprint) const;
  Interval lay_out_offload(ValueId id, Moment left_at, const Touch& use, Footprint& footprint);
  void exchange(const Footprint& before, const Footprint& after);
  void end_trial();

  const Problem* problem_;
  std::stop_token stop_;
  std::vector<History> histories_;
  std::vector<Footprint> footprints_;
  Timeline device_;
  Timeline host_;
  /// If not, the host's timeline is not kept.
  bool can_fill_host_ = false;
  LinkCalendar link_;
  double seconds_ = 0;
  std::int64_t work_ = 0;

  // The open trial. Entries past `edited_count_` are spares, kept for their capacity.
  std::vector<Original> originals_;
  std::size_t edited_count_ = 0;
  std::vector<bool> is_edited_;
  bool is_scored_ = false;

  std::vector<History> bookmarked_;
  std::vector<ValueId> changed_since_bookmark_;
  std::vector<bool> is_changed_since_bookmark_;
};

}  // namespace ebbtide::planner

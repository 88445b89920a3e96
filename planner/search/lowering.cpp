#include "planner/search/lowering.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "planner/search/level_tree.h"
#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

/// Index into the sequence of everything that runs on the compute stream, replays included.
using Slot = std::int32_t;

// Copies are given this many times their predicted time where memory allows: the link is shared.
constexpr double kCopySlack = 2.0;

struct Offload {
  ValueId value;
  std::int64_t bytes;
  /// The first slot that does not need it, and the next one that does.
  Slot released;
  Slot needed;
  bool returns;
  /// It is off the device in [freed, fetched).
  Slot freed;
  Slot fetched;
};

class Lowering {
 public:
  Lowering(const Problem& problem, const std::vector<History>& histories,
           const std::stop_token& stop)
      : problem_(problem), graph_(problem.graph), histories_(histories), stop_(stop) {
    list_slots();
    for (ValueId id = 0; id < graph_.value_count(); ++id) add_value(id);
    std::partial_sum(bytes_.begin(), bytes_.end(), bytes_.begin());
    for (Slot slot = 0; slot < slot_count(); ++slot) {
      throw_if_stopped(stop_);
      bytes_[slot] += graph_.ops[stage_of(slots_[slot])].background_bytes +
                      running_bytes(graph_, op_of(slots_[slot]));
    }
  }

  Plan finish() && {
    if (!offloads_.empty()) {
      LevelTree levels(bytes_);
      delay_frees(1, levels);
      advance_fetches(levels);
      delay_frees(kCopySlack, levels);
    }
    add_offload_actions();
    free_by_products();
    std::ranges::stable_sort(steps_, stoppable_less(stop_),
                             [](const Step& s) { return std::tie(s.slot, s.phase); });
    for (const Step& step : steps_) {
      const OpId stage = step.slot < slot_count() ? stage_of(slots_[step.slot]) : graph_.op_count();
      plan_.actions.push_back({stage, step.kind, step.target});
    }
    return std::move(plan_);
  }

 private:
  /// The order of the actions that come before one slot.
  enum class Phase : std::uint8_t { kCopyOut, kFree, kFetch, kReplay };
  struct Step {
    Slot slot;
    Phase phase;
    ActionKind kind;
    std::int32_t target;
  };

  [[nodiscard]] Slot slot_count() const { return static_cast<Slot>(slots_.size()); }

  /// The first slot that starts at or after the moment.
  [[nodiscard]] Slot slot_from(Moment moment) const {
    return static_cast<Slot>(std::ranges::lower_bound(slots_, moment) - slots_.begin());
  }

  void list_slots() {
    for (OpId op = 0; op < graph_.op_count(); ++op) slots_.push_back(op_start(op, op));
    for (const History& history : histories_) {
      throw_if_stopped(stop_);
      for (const Touch& touch : history) {
        if (touch.kind == Touch::Kind::kReplay) slots_.push_back(round_to_start(touch.moment));
      }
    }
    std::ranges::sort(slots_, stoppable_less(stop_));
    slots_.erase(std::unique(slots_.begin(), slots_.end()), slots_.end());
    bytes_.assign(slots_.size() + 1, 0);
    start_seconds_.assign(1, 0);
    for (Slot slot = 0; slot < slot_count(); ++slot) {
      throw_if_stopped(stop_);
      const OpId op = op_of(slots_[slot]);
      start_seconds_.push_back(start_seconds_.back() + graph_.ops[op].seconds);
      if (op == stage_of(slots_[slot])) continue;
      replay_step_.resize(slot + 1);
      replay_step_[slot] = steps_.size();
      steps_.push_back({slot, Phase::kReplay, ActionKind::kReplay, op});
    }
  }

  void add_value(ValueId id) {
    throw_if_stopped(stop_);
    const Value& value = graph_.values[id];
    const History& history = histories_[id];
    Moment begin = history.front().moment;
    for (std::size_t index = 1; index <= history.size(); ++index) {
      if (index < history.size() && history[index].continues()) continue;
      const bool is_offloaded = index < history.size() && history[index].fetched;
      const Moment last = history[index - 1].moment;
      const Moment end = is_offloaded ? round_to_end(last) : last;
      bytes_[slot_from(begin)] += value.bytes;
      bytes_[slot_from(end)] -= value.bytes;

      const bool is_first = begin == history.front().moment;
      const OpId let_go = value.spans.front().last;
      const bool is_held =
          !is_first || is_offloaded || stage_of(last) > let_go || value.saved_until > let_go;
      if (is_first && is_held) plan_.held.push_back(id);
      if (is_offloaded) {
        const Touch& use = history[index];
        const bool returns = needs_device(history, use);
        const Slot needed = returns ? slot_from(round_to_start(use.moment)) : slot_count();
        offloads_.push_back(
            {id, value.bytes, slot_from(end), needed, returns, slot_from(end), needed});
        if (!returns) break;
      } else if (is_held) {
        add_free(id, last);
      }
      if (index == history.size()) break;
      begin = is_offloaded ? round_to_start(history[index].moment) : history[index].moment;
    }
  }

  void add_free(ValueId id, Moment last_use) {
    const Slot slot = slot_from(last_use);
    const bool is_overwritten = last_use == round_to_start(last_use);
    if (is_overwritten && op_of(last_use) != stage_of(last_use)) {
      steps_[replay_step_[slot]].kind = ActionKind::kReplayInPlace;
    } else {
      steps_.push_back({slot, Phase::kFree, ActionKind::kFree, id});
    }
  }

  /// The highest level at which the value still fits.
  [[nodiscard]] std::int64_t most_bytes_beside(const Offload& offload) const {
    return problem_.limits.device_bytes - offload.bytes;
  }

  /// By how many slots the value's time off the device may still shrink.
  [[nodiscard]] Slot spare_slots(const Offload& offload) const {
    const bool must_leave = graph_.values[offload.value].placement == Placement::kHost;
    return std::max(offload.fetched - offload.freed - (must_leave ? 1 : 0), 0);
  }

  void delay_frees(double slack, LevelTree& levels) {
    std::ranges::stable_sort(offloads_, stoppable_less(stop_), &Offload::released);
    std::vector<double> done_at;
    double lane_free_at = 0;
    for (const Offload& offload : offloads_) {
      lane_free_at = std::max(lane_free_at, start_seconds_[offload.released]) +
                     slack * problem_.device.copy_seconds(offload.bytes);
      done_at.push_back(lane_free_at);
    }
    // The copies that finish last have the first claim on memory.
    for (std::size_t index = offloads_.size(); index-- > 0;) {
      Offload& offload = offloads_[index];
      throw_if_stopped(stop_);
      const auto copied = static_cast<Slot>(
          std::ranges::lower_bound(start_seconds_, done_at[index]) - start_seconds_.begin());
      const Slot latest = std::clamp(copied, offload.freed, offload.freed + spare_slots(offload));
      const Slot freed = levels.first_above(offload.freed, latest, most_bytes_beside(offload));
      levels.add(offload.freed, freed, offload.bytes);
      offload.freed = freed;
    }
  }

  void advance_fetches(LevelTree& levels) {
    std::ranges::stable_sort(offloads_, stoppable_less(stop_), &Offload::needed);
    std::vector<double> start_by(offloads_.size());
    double lane_busy_from = start_seconds_.back();
    for (std::size_t index = offloads_.size(); index-- > 0;) {
      const Offload& offload = offloads_[index];
      if (!offload.returns) continue;
      lane_busy_from = std::min(lane_busy_from, start_seconds_[offload.needed]) -
                       kCopySlack * problem_.device.copy_seconds(offload.bytes);
      start_by[index] = lane_busy_from;
    }
    for (std::size_t index = 0; index < offloads_.size(); ++index) {
      Offload& offload = offloads_[index];
      if (!offload.returns) continue;
      throw_if_stopped(stop_);
      const auto in_time = static_cast<Slot>(
          std::ranges::upper_bound(start_seconds_, start_by[index]) - start_seconds_.begin() - 1);
      const Slot earliest =
          std::clamp(in_time, offload.fetched - spare_slots(offload), offload.fetched);
      const Slot fetched =
          levels.last_above(earliest, offload.fetched, most_bytes_beside(offload)) + 1;
      levels.add(fetched, offload.fetched, offload.bytes);
      offload.fetched = fetched;
    }
  }

  void add_offload_actions() {
    std::ranges::stable_sort(offloads_, stoppable_less(stop_), &Offload::needed);
    for (const Offload& offload : offloads_) {
      // It found room all the way, so it need not leave.
      if (offload.freed == offload.fetched) continue;
      steps_.push_back({offload.released, Phase::kCopyOut, ActionKind::kCopyOut, offload.value});
      steps_.push_back({offload.freed, Phase::kFree, ActionKind::kFree, offload.value});
      if (!offload.returns) continue;
      steps_.push_back({offload.fetched, Phase::kFetch, ActionKind::kFetch, offload.value});
    }
  }

  /// A replay makes all of its outputs. Those that nobody asked for go at once.
  void free_by_products() {
    std::ranges::sort(offloads_, stoppable_less(stop_), &Offload::value);
    for (Slot slot = 0; slot < slot_count(); ++slot) {
      throw_if_stopped(stop_);
      const Moment end = round_to_end(slots_[slot]);
      if (op_of(end) == stage_of(end)) continue;
      for (const ValueId id : graph_.ops[op_of(end)].outputs) {
        const History& history = histories_[id];
        const std::size_t next = index_after(history, end);
        if (!graph_.values[id].recomputable || history[next - 1].moment == end) continue;
        const auto is_away = [&](const Offload& offload) {
          return offload.freed <= slot && slot < offload.fetched;
        };
        const bool is_dropped = next == history.size() || history[next].makes();
        if (is_dropped ||
            (history[next].fetched &&
             std::ranges::any_of(std::ranges::equal_range(offloads_, id, {}, &Offload::value),
                                 is_away))) {
          steps_.push_back({slot + 1, Phase::kFree, ActionKind::kFree, id});
        }
      }
    }
  }

  const Problem& problem_;
  const Graph& graph_;
  const std::vector<History>& histories_;
  const std::stop_token& stop_;
  std::vector<Moment> slots_;
  std::vector<double> start_seconds_;
  std::vector<std::int64_t> bytes_;
  std::vector<Offload> offloads_;
  std::vector<Step> steps_;
  std::vector<std::size_t> replay_step_;
  Plan plan_;
};

}  // namespace

Plan lower(const Problem& problem, const std::vector<History>& histories,
           const std::stop_token& stop) {
  return Lowering(problem, histories, stop).finish();
}

}  // namespace ebbtide::planner

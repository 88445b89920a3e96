#include "planner/search/local_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <span>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

constexpr double kPriceGrowth = 1.6;
// A descent gives up once the price is high enough for any move to pay, and this many sweeps in a
// row have still moved nothing.
constexpr int kIdleSweepsBeforeGivingUp = 12;
constexpr int kMostSweeps = 120;
constexpr std::int64_t kTrialsPerRound = 128;
constexpr std::int64_t kRoundsPerRetiming = 16;
// Replaying ahead of the use seldom helps, but some budgets can be met in no other way.
constexpr std::uint64_t kTrialsPerEarlyReplay = 10;

/// In [0, 1). Standard distributions differ between libraries; plans must not.
double uniform(std::mt19937_64& random) {
  return static_cast<double>(random() >> 11) * 0x1p-53;
}

}  // namespace

LocalSearch::LocalSearch(const Outlook& outlook, std::uint64_t seed, std::int64_t work_per_phase)
    : schedule_(outlook.problem, outlook.stop),
      moves_(schedule_),
      random_(seed),
      current_(schedule_.score()),
      plain_overflow_(current_.overflow),
      work_per_phase_(work_per_phase) {
  const Problem& problem = outlook.problem;
  const Graph& graph = problem.graph;
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    const bool is_always_held = graph.values[id].spans.front().last == graph.op_count() - 1;
    // Only what backward needs, and what its replays can reach, ever has a gap.
    const bool is_useful = outlook.useful_until[id] != kNone;
    if (is_useful && !is_always_held && (moves_.can_recompute(id) || moves_.can_offload(id))) {
      candidates_.push_back(id);
    }
  }
  std::ranges::stable_sort(candidates_, stoppable_less(outlook.stop),
                           [&](ValueId id) { return -graph.values[id].bytes; });

  const bool offloads = problem.limits.host_bytes > 0;
  ways_ = {Way::kKeep};
  if (problem.limits.recompute) {
    ways_.insert(ways_.end(), {Way::kRecompute, Way::kRecomputeAgain, Way::kRecomputeFromKept,
                               Way::kRecomputeDeeply});
    if (offloads) ways_.push_back(Way::kRecomputeFromHost);
  }
  if (offloads) ways_.insert(ways_.end(), {Way::kOffloadOverPeak, Way::kOffloadThroughout});
}

void LocalSearch::start_from(const std::vector<bool>& replayed_ops) {
  const Graph& graph = schedule_.problem().graph;
  const OpId peak = schedule_.device().highest_stage(0, graph.op_count() - 1);
  // In the order in which backward asks, so that later needs find their replay made.
  for (OpId op = peak - 1; op >= 0; --op) {
    if (!replayed_ops[op]) continue;
    for (const ValueId id : graph.ops[op].outputs) {
      const Gap gap{id, index_after(schedule_.history(id), op_end(peak, peak))};
      if (gap.index < schedule_.history(id).size() && moves_.can_recompute(id) &&
          moves_.is_evictable(gap)) {
        moves_.recompute(gap, {.replayed_ops = &replayed_ops});
        accept(schedule_.score());
      }
    }
  }
}

void LocalSearch::start_from(const std::vector<History>& histories) {
  for (ValueId id = 0; id < std::ssize(histories); ++id) schedule_.edit(id) = histories[id];
  accept(schedule_.score());
  seconds_per_overflow_ = current_.seconds / plain_overflow_;
  begin_phase();
  retime_copies();
  sweep();
}

double LocalSearch::energy(const Schedule::Score& score) const {
  return score.fits_host ? score.seconds + seconds_per_overflow_ * score.overflow
                         : std::numeric_limits<double>::infinity();
}

void LocalSearch::accept(const Schedule::Score& score) {
  schedule_.accept();
  current_ = score;
  if (score.overflow == 0 && score.fits_host && (!has_fit() || score.seconds < best_seconds_)) {
    best_seconds_ = std::max(score.seconds, 0.0);
    schedule_.bookmark();
  }
}

bool LocalSearch::make(Way way, Gap gap, double price_scale) {
  const History& history = schedule_.history(gap.value);
  if (way == Way::kKeep) {
    if (history[gap.index].continues()) return false;
    moves_.keep(gap);
    return true;
  }
  if (way == Way::kRecomputeEarly && history[gap.index].makes()) {
    moves_.keep(gap);
    if (gap.index < history.size()) make(way, gap, price_scale);
    return true;
  }
  if (!moves_.is_evictable(gap)) return false;
  if (way == Way::kOffloadOverPeak || way == Way::kOffloadThroughout) {
    if (!moves_.can_offload(gap.value)) return false;
    const Touch& use = history[gap.index];
    Span away{stage_of(history[gap.index - 1].moment), stage_of(use.moment)};
    if (way == Way::kOffloadOverPeak) {
      const OpId peak =
          schedule_.device().highest_stage(std::min(away.first + 1, away.last), away.last);
      const bool widen = use.fetched && current_.overflow > 0;
      away = widen ? Span{std::min(peak, use.away.first), std::max(peak, use.away.last)}
                   : Span{peak, peak};
    }
    moves_.offload(gap, away);
    return true;
  }
  if (!moves_.can_recompute(gap.value)) return false;
  if (way == Way::kRecomputeFromKept || way == Way::kRecomputeFromHost) price_scale = 0;
  if (way == Way::kRecomputeDeeply) price_scale *= 30;
  return moves_.recompute(gap, {.seconds_per_byte_stage = price_scale * seconds_per_overflow_,
                                .merge = way != Way::kRecomputeAgain,
                                .is_early = way == Way::kRecomputeEarly,
                                .offload = way == Way::kRecomputeFromHost});
}

/// Takes the best way of spending the gap, if any beats the present one.
bool LocalSearch::improve(Gap gap) {
  throw_if_stopped(schedule_.stop());
  const Problem& problem = schedule_.problem();
  const Value& value = problem.graph.values[gap.value];
  const History& history = schedule_.history(gap.value);
  const double most_gain_seconds =
      current_.overflow == 0
          ? 0
          : seconds_per_overflow_ * static_cast<double>(value.bytes) *
                moves_.crowded_stages(stage_start(stage_of(history[gap.index - 1].moment) - 1),
                                      history[gap.index].moment);
  if (history[gap.index].continues() && most_gain_seconds < problem.device.action_seconds &&
      value.placement != Placement::kHost) {
    return false;
  }

  std::optional<Way> best_way;
  // Rounding in the running total must not pass for progress.
  double best_energy = energy(current_) * (1 - 1e-12) - 1e-12;
  for (const Way way : ways_) {
    if (!make(way, gap, 1)) continue;
    const double tried_energy = energy(schedule_.score());
    schedule_.reject();
    if (tried_energy < best_energy) {
      best_energy = tried_energy;
      best_way = way;
    }
  }
  if (!best_way) return false;
  make(*best_way, gap, 1);
  accept(schedule_.score());
  return true;
}

void LocalSearch::retime_copies() {
  if (schedule_.problem().limits.host_bytes == 0) return;
  schedule_.retime_copies();
  accept(schedule_.score());
}

bool LocalSearch::sweep() {
  moves_.survey();
  bool moved = false;
  for (const ValueId id : candidates_) {
    for (std::size_t index = 1; index < schedule_.history(id).size(); ++index) {
      if (schedule_.work() > work_limit_) break;
      moved = improve({id, index}) || moved;
    }
  }
  return moved;
}

void LocalSearch::begin_phase() {
  work_limit_ = schedule_.work() + work_per_phase_;
}

bool LocalSearch::descend() {
  begin_phase();
  const Problem& problem = schedule_.problem();
  accept(current_);
  if (current_.overflow > 0) {
    double step_seconds = 0;
    for (const Op& op : problem.graph.ops)
      step_seconds += op.seconds + problem.device.action_seconds;
    // The first price is a thousandth of the one at which fitting is worth a whole step. After a
    // walk, it is the price that the walk paid.
    seconds_per_overflow_ = std::max(1e-3 * step_seconds / plain_overflow_, seconds_per_overflow_);
    const double dear_seconds =
        100 * (step_seconds + problem.device.copy_seconds(problem.limits.device_bytes));
    int idle_sweeps = 0;
    for (int round = 0; round < kMostSweeps && current_.overflow > 0; ++round) {
      retime_copies();
      idle_sweeps = sweep() ? 0 : idle_sweeps + 1;
      const bool is_dear = seconds_per_overflow_ * current_.overflow > dear_seconds;
      if (is_dear && idle_sweeps > 0 && problem.limits.recompute &&
          ways_.back() != Way::kRecomputeEarly) {
        ways_.push_back(Way::kRecomputeEarly);
      }
      if ((is_dear && idle_sweeps >= kIdleSweepsBeforeGivingUp) || schedule_.work() > work_limit_)
        break;
      if (current_.overflow > 0)
        seconds_per_overflow_ *= std::pow(kPriceGrowth, 1 + idle_sweeps / 2);
    }
  }
  // The last moves may have saved more than was needed. At this price no overflow is accepted, so
  // the sweep only takes back what can be spared.
  begin_phase();
  const double price = seconds_per_overflow_;
  seconds_per_overflow_ = 1e9;
  if (current_.overflow == 0) sweep();
  seconds_per_overflow_ = price;
  return has_fit();
}

void LocalSearch::anneal(std::int64_t trials_per_value, std::int64_t most_trials, double heat) {
  const auto rounds =
      std::min(most_trials, trials_per_value * std::ssize(candidates_)) / kTrialsPerRound;
  const auto evicted = std::ranges::count_if(candidates_, [&](ValueId id) {
    return !std::ranges::all_of(std::span(schedule_.history(id)).subspan(1), &Touch::continues);
  });
  if (evicted == 0) return;
  begin_phase();
  const double first_temperature = 0.15 * heat * current_.seconds / static_cast<double>(evicted);
  const std::int64_t rounds_per_survey = 1 + schedule_.problem().graph.op_count() / 2048;
  for (std::int64_t round = 0; round < rounds && schedule_.work() < work_limit_; ++round) {
    const double temperature = first_temperature * std::pow(0.01, static_cast<double>(round) /
                                                                      static_cast<double>(rounds));
    if (round % rounds_per_survey == 0) moves_.survey();
    if (round % kRoundsPerRetiming == 0) retime_copies();
    // The price keeps the schedule at the edge of fitting, so that one eviction can be traded for
    // another.
    seconds_per_overflow_ *= current_.overflow > 0 ? 1.1 : 0.85;
    for (std::int64_t trial = 0; trial < kTrialsPerRound; ++trial) {
      // Squaring favours the large values.
      const double pick = uniform(random_);
      const ValueId id = candidates_[static_cast<std::size_t>(
          pick * pick * static_cast<double>(candidates_.size()))];
      const History& history = schedule_.history(id);
      if (history.size() <= 2) continue;
      const Gap gap{id, 2 + random_() % (history.size() - 2)};
      Way way = history[gap.index].makes() ? Way::kKeep : ways_[random_() % ways_.size()];
      if (schedule_.problem().limits.recompute && random_() % kTrialsPerEarlyReplay == 0) {
        way = Way::kRecomputeEarly;
      }
      if (!make(way, gap, std::pow(10, 2 * uniform(random_) - 1))) continue;
      const Schedule::Score score = schedule_.score();
      if (energy(score) - energy(current_) <= -temperature * std::log(1 - uniform(random_))) {
        accept(score);
      } else {
        schedule_.reject();
      }
    }
  }
}

}  // namespace ebbtide::planner

#include "planner/search/min_cut.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "planner/search/flow_network.h"
#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

// Capacities are in nanoseconds.
constexpr std::int64_t kUncuttable = std::int64_t{1} << 56;
constexpr int kBisections = 10;

/// Ops on the sink's side are replayed, and pay their time. A value on the sink's side is needed
/// after the peak, and pays for its bytes unless its producer is replayed.
class Cut {
 public:
  struct Solution {
    std::int64_t saved_bytes;
    double replay_seconds;
  };

  /// A value that is saved but never asked for is needed only if `retains`.
  Cut(const Outlook& outlook, OpId peak, bool retains)
      : graph_(outlook.problem.graph),
        stop_(outlook.stop),
        source_(graph_.op_count() + graph_.value_count()),
        sink_(source_ + 1) {
    for (OpId id = 0; id < peak; ++id) {
      const Op& op = graph_.ops[id];
      replay_arcs_.push_back(connect(
          source_, id, std::llround(1e9 * (op.seconds + outlook.problem.device.action_seconds))));
      for (const ValueId input : op.inputs) connect(node_of(input), id, kUncuttable);
    }
    const Moment moment = op_start(peak, peak);
    for (ValueId id = 0; id < graph_.value_count(); ++id) {
      const Value& value = graph_.values[id];
      if (value.spans.front().first >= peak || program_holds(value, moment)) continue;
      const std::int32_t maker =
          value.recomputable && outlook.problem.limits.recompute ? value.producer : source_;
      keep_arcs_.emplace_back(connect(maker, node_of(id), 0), value.bytes);
      if (outlook.plain[id].back().moment > moment) {
        if (retains || value.spans.back().first > peak) connect(node_of(id), sink_, kUncuttable);
        plain_bytes_ += value.bytes;
      }
    }
  }

  Solution solve(double seconds_per_byte) {
    for (const auto& [arc, bytes] : keep_arcs_) {
      arcs_[arc].capacity =
          std::llround(std::min(1e9 * seconds_per_byte * static_cast<double>(bytes), 0x1p44));
    }
    is_with_sink_ = sink_side(arcs_, sink_ + 1, source_, sink_, stop_);
    std::int64_t saved_bytes = plain_bytes_;
    for (const auto& [arc, bytes] : keep_arcs_) {
      if (!is_with_sink(arcs_[arc].from) && is_with_sink(arcs_[arc].to)) saved_bytes -= bytes;
    }
    std::int64_t replay_nanoseconds = 0;
    for (const std::size_t arc : replay_arcs_) {
      if (is_with_sink(arcs_[arc].to)) replay_nanoseconds += arcs_[arc].capacity;
    }
    return {saved_bytes, 1e-9 * static_cast<double>(replay_nanoseconds)};
  }

  [[nodiscard]] bool is_with_sink(std::int32_t node) const { return is_with_sink_[node]; }

 private:
  [[nodiscard]] std::int32_t node_of(ValueId id) const { return graph_.op_count() + id; }

  std::size_t connect(std::int32_t from, std::int32_t to, std::int64_t nanoseconds) {
    throw_if_stopped(stop_);
    arcs_.push_back({from, to, nanoseconds});
    return arcs_.size() - 1;
  }

  const Graph& graph_;
  const std::stop_token& stop_;
  std::int32_t source_;
  std::int32_t sink_;
  std::vector<Arc> arcs_;
  std::vector<bool> is_with_sink_;
  /// Each is an index into the arcs, here with the bytes of its value.
  std::vector<std::pair<std::size_t, std::int64_t>> keep_arcs_;
  std::vector<std::size_t> replay_arcs_;
  std::int64_t plain_bytes_ = 0;
};

/// The plain step's fullest stage.
struct Peak {
  explicit Peak(const Outlook& outlook) {
    const Problem& problem = outlook.problem;
    stage = static_cast<OpId>(std::ranges::max_element(outlook.plain_level_bytes) -
                              outlook.plain_level_bytes.begin());
    bytes = outlook.plain_level_bytes[stage];
    excess_bytes = bytes - problem.limits.device_bytes;
    for (OpId op = 0; op < problem.graph.op_count(); ++op) {
      (op < stage ? seconds_before : seconds_after) += problem.graph.ops[op].seconds;
    }
    mean_seconds_per_byte =
        (seconds_before + stage * problem.device.action_seconds) / static_cast<double>(bytes);
  }

  OpId stage = 0;
  std::int64_t bytes = 0;
  std::int64_t excess_bytes = 0;
  double seconds_before = 0;
  double seconds_after = 0;
  double mean_seconds_per_byte = 0;
};

}  // namespace

std::vector<bool> cheapest_ops_to_replay(const Outlook& outlook) {
  const Peak peak(outlook);
  // Above the mean price the cut soon replays everything from the inputs, which saves nothing.
  double high_price = 2 * peak.mean_seconds_per_byte;
  double low_price = high_price / 1000;
  Cut cut(outlook, peak.stage, true);
  std::vector<bool> replayed(outlook.problem.graph.ops.size(), false);
  for (int round = 0; round < kBisections; ++round) {
    const double price = std::sqrt(low_price * high_price);
    if (cut.solve(price).saved_bytes > peak.excess_bytes) {
      high_price = price;
      continue;
    }
    low_price = price;
    for (OpId op = 0; op < peak.stage; ++op) replayed[op] = cut.is_with_sink(op);
  }
  return replayed;
}

/// At any price, the cut's time plus the price of what it leaves over the budget is a bound.
double least_extra_seconds(const Outlook& outlook) {
  const Problem& problem = outlook.problem;
  const Peak peak(outlook);
  if (peak.excess_bytes <= 0) return 0;
  const auto host_bytes = static_cast<double>(problem.limits.host_bytes);
  const double rate = problem.device.link_bytes_per_second;
  // What is on the host at the peak has left before it, and comes back after it.
  const double link_seconds = std::min(peak.seconds_before, peak.seconds_after);

  double low_price = peak.mean_seconds_per_byte / 300;
  double high_price = peak.mean_seconds_per_byte * 30;
  double least_seconds = 0;
  Cut cut(outlook, peak.stage, false);
  for (int round = 0; round < kBisections; ++round) {
    const double price = std::sqrt(low_price * high_price);
    const auto [saved_bytes, replay_seconds] = cut.solve(price);
    const auto over_bytes = static_cast<double>(peak.excess_bytes - saved_bytes);
    // The host limits what is offloaded, and so does the link. Extra time gives the link longer,
    // so that bound is solved for the extra time.
    least_seconds = std::max(
        {least_seconds, replay_seconds + price * (over_bytes - host_bytes),
         (replay_seconds + price * (over_bytes - rate * link_seconds)) / (1 + price * rate)});
    const bool is_over = over_bytes > std::min(host_bytes, rate * (link_seconds + least_seconds));
    (is_over ? low_price : high_price) = price;
  }
  return least_seconds;
}

}  // namespace ebbtide::planner

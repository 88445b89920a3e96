#include "planner/search/min_cut.h"

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/boykov_kolmogorov_max_flow.hpp>
#include <boost/property_map/function_property_map.hpp>
#include <cmath>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

using Traits = boost::adjacency_list_traits<boost::vecS, boost::vecS, boost::directedS>;

struct Node {
  boost::default_color_type side{};
  std::int64_t distance = 0;
  Traits::edge_descriptor predecessor;
};

struct Arc {
  std::int64_t capacity_nanoseconds = 0;
  std::int64_t residual_nanoseconds = 0;
  Traits::edge_descriptor reverse;
};

using Network = boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS, Node, Arc>;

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
        network_(graph_.ops.size() + graph_.values.size() + 2),
        source_(graph_.ops.size() + graph_.values.size()),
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
      const std::size_t maker =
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
      network_[arc].capacity_nanoseconds =
          std::llround(std::min(1e9 * seconds_per_byte * static_cast<double>(bytes), 0x1p44));
    }
    // Boost's solver has no visitor, but it reads a residual capacity at every turn.
    const auto residuals = boost::make_function_property_map<Traits::edge_descriptor>(
        [&](const Traits::edge_descriptor& arc) -> std::int64_t& {
          throw_if_stopped(stop_);
          return network_[arc].residual_nanoseconds;
        });
    boost::boykov_kolmogorov_max_flow(
        network_, get(&Arc::capacity_nanoseconds, network_), residuals,
        get(&Arc::reverse, network_), get(&Node::predecessor, network_), get(&Node::side, network_),
        get(&Node::distance, network_), get(boost::vertex_index, network_), source_, sink_);
    std::int64_t saved_bytes = plain_bytes_;
    for (const auto& [arc, bytes] : keep_arcs_) {
      if (!is_with_sink(source(arc, network_)) && is_with_sink(target(arc, network_))) {
        saved_bytes -= bytes;
      }
    }
    std::int64_t replay_nanoseconds = 0;
    for (const auto& arc : replay_arcs_) {
      if (is_with_sink(target(arc, network_)))
        replay_nanoseconds += network_[arc].capacity_nanoseconds;
    }
    return {saved_bytes, 1e-9 * static_cast<double>(replay_nanoseconds)};
  }

  [[nodiscard]] bool is_with_sink(std::size_t node) const {
    return network_[node].side == boost::white_color;
  }

 private:
  [[nodiscard]] std::size_t node_of(ValueId id) const { return graph_.ops.size() + id; }

  Traits::edge_descriptor connect(std::size_t from, std::size_t to, std::int64_t nanoseconds) {
    throw_if_stopped(stop_);
    const auto forward = add_edge(from, to, network_).first;
    const auto backward = add_edge(to, from, network_).first;
    network_[forward] = {nanoseconds, 0, backward};
    network_[backward] = {0, 0, forward};
    return forward;
  }

  const Graph& graph_;
  const std::stop_token& stop_;
  Network network_;
  std::size_t source_;
  std::size_t sink_;
  std::vector<std::pair<Traits::edge_descriptor, std::int64_t>> keep_arcs_;
  std::vector<Traits::edge_descriptor> replay_arcs_;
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

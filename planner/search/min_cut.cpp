#include "planner/search/min_cut.h"

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/boykov_kolmogorov_max_flow.hpp>
#include <cmath>
#include <utility>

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
  Cut(const Schedule& plain, OpId peak)
      : graph_(plain.problem().graph),
        network_(graph_.ops.size() + graph_.values.size() + 2),
        source_(graph_.ops.size() + graph_.values.size()),
        sink_(source_ + 1) {
    for (OpId id = 0; id < peak; ++id) {
      const Op& op = graph_.ops[id];
      connect(source_, id,
              std::llround(1e9 * (op.seconds + plain.problem().device.action_seconds)));
      for (const ValueId input : op.inputs) connect(node_of(input), id, kUncuttable);
    }
    const Moment moment = op_start(peak, peak);
    for (ValueId id = 0; id < graph_.value_count(); ++id) {
      const Value& value = graph_.values[id];
      if (value.spans.front().first >= peak || program_holds(value, moment)) continue;
      const std::size_t maker = value.recomputable ? value.producer : source_;
      keep_arcs_.emplace_back(connect(maker, node_of(id), 0), value.bytes);
      if (plain.history(id).back().moment > moment) {
        connect(node_of(id), sink_, kUncuttable);
        plain_bytes_ += value.bytes;
      }
    }
  }

  /// Cuts at this price and returns the bytes saved.
  std::int64_t solve(double seconds_per_byte) {
    for (const auto& [arc, bytes] : keep_arcs_) {
      network_[arc].capacity_nanoseconds =
          std::llround(std::min(1e9 * seconds_per_byte * static_cast<double>(bytes), 0x1p44));
    }
    boost::boykov_kolmogorov_max_flow(
        network_, get(&Arc::capacity_nanoseconds, network_),
        get(&Arc::residual_nanoseconds, network_), get(&Arc::reverse, network_),
        get(&Node::predecessor, network_), get(&Node::side, network_),
        get(&Node::distance, network_), get(boost::vertex_index, network_), source_, sink_);
    std::int64_t saved_bytes = plain_bytes_;
    for (const auto& [arc, bytes] : keep_arcs_) {
      if (!is_with_sink(source(arc, network_)) && is_with_sink(target(arc, network_))) {
        saved_bytes -= bytes;
      }
    }
    return saved_bytes;
  }

  [[nodiscard]] bool is_with_sink(std::size_t node) const {
    return network_[node].side == boost::white_color;
  }

 private:
  [[nodiscard]] std::size_t node_of(ValueId id) const { return graph_.ops.size() + id; }

  Traits::edge_descriptor connect(std::size_t from, std::size_t to, std::int64_t nanoseconds) {
    const auto forward = add_edge(from, to, network_).first;
    const auto backward = add_edge(to, from, network_).first;
    network_[forward] = {nanoseconds, 0, backward};
    network_[backward] = {0, 0, forward};
    return forward;
  }

  const Graph& graph_;
  Network network_;
  std::size_t source_;
  std::size_t sink_;
  std::vector<std::pair<Traits::edge_descriptor, std::int64_t>> keep_arcs_;
  std::int64_t plain_bytes_ = 0;
};

}  // namespace

std::vector<bool> cheapest_ops_to_replay(const Schedule& plain) {
  const Graph& graph = plain.problem().graph;
  const OpId peak = plain.device().highest_stage(0, graph.op_count() - 1);
  const std::int64_t peak_bytes = plain.device().level_bytes(peak);
  const std::int64_t excess_bytes = peak_bytes - plain.problem().limits.device_bytes;
  double forward_seconds = 0;
  for (OpId op = 0; op < peak; ++op) {
    forward_seconds += graph.ops[op].seconds + plain.problem().device.action_seconds;
  }

  // Above the mean price the cut soon replays everything from the inputs, which saves nothing.
  double high_price = 2 * forward_seconds / static_cast<double>(peak_bytes);
  double low_price = high_price / 1000;
  Cut cut(plain, peak);
  std::vector<bool> replayed(graph.ops.size(), false);
  for (int round = 0; round < kBisections; ++round) {
    const double price = std::sqrt(low_price * high_price);
    if (cut.solve(price) > excess_bytes) {
      high_price = price;
      continue;
    }
    low_price = price;
    for (OpId op = 0; op < peak; ++op) replayed[op] = cut.is_with_sink(op);
  }
  return replayed;
}

}  // namespace ebbtide::planner

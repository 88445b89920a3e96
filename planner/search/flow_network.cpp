#include "planner/search/flow_network.h"

#include <boost/graph/boykov_kolmogorov_max_flow.hpp>
#include <boost/graph/compressed_sparse_row_graph.hpp>
#include <boost/property_map/function_property_map.hpp>
#include <numeric>
#include <utility>

#include "planner/stop.h"

namespace ebbtide::planner {

std::vector<bool> sink_side(const std::vector<Arc>& arcs, std::int32_t node_count,
                            std::int32_t source, std::int32_t sink, const std::stop_token& stop) {
  // Compressed rows take a few allocations, where adjacency lists take one for each arc.
  using Network =
      boost::compressed_sparse_row_graph<boost::directedS, boost::no_property, boost::no_property,
                                         boost::no_property, std::uint32_t, std::uint32_t>;
  using Edge = Network::edge_descriptor;

  // Each arc is an edge and its reverse, and edges are numbered in the order of their sources.
  std::vector<std::uint32_t> next_edge(node_count + 1);
  for (const Arc& arc : arcs) {
    ++next_edge[arc.from + 1];
    ++next_edge[arc.to + 1];
  }
  std::partial_sum(next_edge.begin(), next_edge.end(), next_edge.begin());
  std::vector<std::pair<std::uint32_t, std::uint32_t>> ends(2 * arcs.size());
  std::vector<std::int64_t> capacities(ends.size());
  throw_if_stopped(stop);
  std::vector<std::int64_t> residuals(ends.size());
  std::vector<Edge> reverses(ends.size());
  for (const Arc& arc : arcs) {
    throw_if_stopped(stop);
    const std::uint32_t forward = next_edge[arc.from]++;
    const std::uint32_t backward = next_edge[arc.to]++;
    ends[forward] = {arc.from, arc.to};
    ends[backward] = {arc.to, arc.from};
    capacities[forward] = arc.capacity;
    reverses[forward] = Edge(arc.to, backward);
    reverses[backward] = Edge(arc.from, forward);
  }
  Network network(boost::edges_are_sorted, ends.begin(), ends.end(), node_count);

  // Boost's solver has no visitor, but it reads a residual capacity at every turn.
  const auto residual_of =
      boost::make_function_property_map<Edge>([&](const Edge& edge) -> std::int64_t& {
        throw_if_stopped(stop);
        return residuals[edge.idx];
      });
  const auto edge_index = get(boost::edge_index, network);
  std::vector<boost::default_color_type> trees(node_count);
  boost::boykov_kolmogorov_max_flow(
      network, boost::make_iterator_property_map(capacities.begin(), edge_index), residual_of,
      boost::make_iterator_property_map(reverses.begin(), edge_index), trees.data(),
      get(boost::vertex_index, network), source, sink);
  std::vector<bool> is_with_sink(node_count);
  for (std::int32_t node = 0; node < node_count; ++node)
    is_with_sink[node] = trees[node] == boost::white_color;
  return is_with_sink;
}

}  // namespace ebbtide::planner

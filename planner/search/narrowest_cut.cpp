#include "planner/search/narrowest_cut.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

namespace ebbtide::planner {

ValueIds narrowest_cut(const Graph& graph, std::span<const OpId> ops, const ValueIds& wanted) {
  // A failure mostly has a narrow place soon after it, and a chain can be as long as the step.
  constexpr std::size_t kMostPlaces = 4096;
  const auto places = ops.first(std::min(ops.size(), kMostPlaces));
  const auto place_of = [&](ValueId id) -> std::size_t {
    const OpId producer = graph.values[id].producer;
    const auto found = std::ranges::lower_bound(places, producer);
    return found != places.end() && *found == producer ? found - places.begin() : places.size();
  };
  std::map<ValueId, std::size_t> last_read_at;
  const auto note_read = [&](ValueId id, std::size_t place) {
    if (place_of(id) < places.size()) last_read_at[id] = std::min(place, places.size());
  };
  for (std::size_t place = 0; place < ops.size(); ++place) {
    for (const ValueId id : graph.ops[ops[place]].inputs) note_read(id, place);
  }
  for (const ValueId id : wanted) note_read(id, ops.size());

  std::vector<std::int64_t> passing_bytes(places.size() + 1);
  for (const auto& [id, last_read] : last_read_at) {
    passing_bytes[place_of(id)] += graph.values[id].bytes;
    passing_bytes[last_read] -= graph.values[id].bytes;
  }
  passing_bytes.pop_back();
  std::partial_sum(passing_bytes.begin(), passing_bytes.end(), passing_bytes.begin());
  // Of equal places the last is taken, so that ops in place do not split a value from its result.
  const std::size_t narrowest =
      passing_bytes.rend() - std::min_element(passing_bytes.rbegin(), passing_bytes.rend()) - 1;
  ValueIds cut;
  for (const auto& [id, last_read] : last_read_at) {
    if (place_of(id) <= narrowest && narrowest < last_read) cut.push_back(id);
  }
  return cut;
}

}  // namespace ebbtide::planner

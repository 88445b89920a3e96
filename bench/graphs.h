// Graphs for the planner's tests and benchmarks.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "planner/planner.h"

namespace ebbtide::planner {

/// Writes a graph as a program would run it. A value is released after its last read.
class GraphBuilder {
 public:
  ValueId input(std::int64_t bytes) {
    graph_.values.push_back({.bytes = bytes, .spans = {{0, 0}}});
    permanent_.push_back(graph_.value_count() - 1);
    return permanent_.back();
  }

  ValueId op(double seconds, const std::vector<ValueId>& inputs, std::int64_t bytes,
             bool recomputable = true) {
    for (const ValueId id : inputs) graph_.values[id].spans.back().last = graph_.op_count();
    graph_.ops.push_back(
        {.name = "op", .seconds = seconds, .inputs = {inputs.begin(), inputs.end()}});
    return also_output(bytes, recomputable);
  }

  ValueId also_output(std::int64_t bytes, bool recomputable = true) {
    const OpId op = graph_.op_count() - 1;
    graph_.values.push_back(
        {.bytes = bytes, .producer = op, .spans = {{op, op}}, .recomputable = recomputable});
    graph_.ops.back().outputs.push_back(graph_.value_count() - 1);
    return graph_.value_count() - 1;
  }

  ValueId op_in_place(double seconds, ValueId target, std::vector<ValueId> others = {}) {
    graph_.values[target].overwritten_by = graph_.op_count();
    others.push_back(target);
    return op(seconds, others, graph_.values[target].bytes);
  }

  /// Unpacks the saved values, then runs an op on them and the gradient.
  ValueId backward(double seconds, std::vector<ValueId> saved, ValueId gradient,
                   std::int64_t bytes) {
    for (const ValueId id : saved) {
      const bool is_permanent = graph_.values[id].producer == kNone;
      if (!is_permanent) graph_.values[id].spans.push_back({graph_.op_count(), graph_.op_count()});
      graph_.ops.push_back({.name = "unpack"});
    }
    for (const ValueId id : saved) graph_.values[id].saved_until = graph_.op_count();
    saved.push_back(gradient);
    return op(seconds, saved, bytes, false);
  }

  Graph& graph() { return graph_; }

  Graph finish() {
    for (const ValueId id : permanent_) graph_.values[id].spans = {{0, graph_.op_count() - 1}};
    return graph_;
  }

 private:
  Graph graph_;
  std::vector<ValueId> permanent_;
};

/// Layers that each take one second and save their input, with gradients of no size.
inline Graph chain(int layers, std::int64_t bytes) {
  GraphBuilder builder;
  std::vector<ValueId> activations{builder.input(0)};
  for (int layer = 0; layer < layers; ++layer) {
    activations.push_back(builder.op(1, {activations.back()}, bytes));
  }
  ValueId gradient = builder.op(1, {activations.back()}, 0, false);
  for (int layer = layers; layer > 0; --layer) {
    gradient = builder.backward(1, {activations[layer]}, gradient, 0);
  }
  return builder.finish();
}

/// A GRU cell of width 64, unrolled at a batch of 128, with the ops and times of the CPU's kernel.
/// Its gates are computed in place, and every cell reads the same weights. With `is_packed` the
/// batch shrinks to a half along the chain.
inline Graph unrolled_gru(int cells, bool is_packed = false) {
  constexpr double kPointwise = 2e-5;
  struct Cell {
    ValueId previous, gates, gates_copy, candidate, difference_copy;
    std::int64_t bytes;
  };
  GraphBuilder builder;
  const ValueId sequence = builder.input(0);
  const ValueId input_weights = builder.input(13'056);
  const ValueId hidden_weights = builder.input(49'920);
  ValueId hidden = builder.op(kPointwise, {}, 32'768);
  std::vector<Cell> unrolled;
  for (int index = 0; index < cells; ++index) {
    const std::int64_t rows = is_packed ? 128 - 64 * index / cells : 128;
    Cell cell{.previous = hidden, .bytes = 256 * rows};
    const ValueId from_input = builder.op(6e-5, {sequence, input_weights}, 3 * cell.bytes);
    cell.gates = builder.op(9e-5, {hidden, hidden_weights}, 3 * cell.bytes);
    for (int gate = 0; gate < 2; ++gate) {
      cell.gates = builder.op_in_place(kPointwise, cell.gates, {from_input});
      cell.gates = builder.op_in_place(kPointwise, cell.gates);
    }
    cell.gates_copy = builder.op(kPointwise, {cell.gates}, cell.bytes);
    cell.gates = builder.op_in_place(kPointwise, cell.gates);
    cell.candidate = builder.op(kPointwise, {from_input, cell.gates}, cell.bytes);
    cell.candidate = builder.op_in_place(kPointwise, cell.candidate);
    hidden = builder.op(kPointwise, {hidden, cell.candidate}, cell.bytes);
    cell.difference_copy = builder.op(kPointwise, {hidden}, cell.bytes);
    hidden = builder.op_in_place(kPointwise, hidden, {cell.gates});
    hidden = builder.op_in_place(kPointwise, hidden, {cell.candidate});
    unrolled.push_back(cell);
  }
  ValueId gradient = builder.op(kPointwise, {hidden}, 32'768, false);
  std::ranges::reverse(unrolled);
  for (const Cell& cell : unrolled) {
    gradient = builder.backward(6e-5, {cell.gates, cell.difference_copy}, gradient, cell.bytes);
    gradient = builder.backward(kPointwise, {cell.candidate}, gradient, cell.bytes);
    gradient = builder.backward(4e-5, {cell.gates, cell.gates_copy}, gradient, cell.bytes);
    gradient = builder.backward(kPointwise, {cell.gates}, gradient, cell.bytes);
    gradient = builder.backward(4e-5, {cell.gates}, gradient, 3 * cell.bytes);
    gradient = builder.backward(2e-4, {cell.previous, hidden_weights}, gradient, cell.bytes);
    gradient = builder.backward(1e-4, {sequence}, gradient, cell.bytes);
  }
  return builder.finish();
}

/// The time of the ops that can be replayed, which is one forward pass.
inline double forward_seconds(const Graph& graph) {
  double seconds = 0;
  for (const Op& op : graph.ops) {
    if (!op.outputs.empty() && graph.values[op.outputs.front()].recomputable) seconds += op.seconds;
  }
  return seconds;
}

/// Skip connections, in-place ops, second outputs, opaque ops, workspace and unused saves.
inline Graph random_graph(std::mt19937& random, int forward_ops) {
  const auto below = [&](std::size_t bound) { return static_cast<std::int64_t>(random() % bound); };
  const auto seconds = [&] {
    return 1e-4 * static_cast<double>(1 + below(below(3) == 0 ? 100 : 5));
  };
  GraphBuilder builder;
  std::vector<ValueId> readable{builder.input(1000)};
  std::vector<std::vector<ValueId>> saves;
  for (int count = 0; count < forward_ops; ++count) {
    const ValueId newest = readable.back();
    const bool is_saved = !saves.empty() && std::ranges::count(saves.back(), newest) > 0;
    std::vector<ValueId> saved;
    if (count > 0 && !is_saved && below(4) == 0) {
      readable.back() = builder.op_in_place(seconds(), newest);
    } else {
      std::vector<ValueId> inputs{newest};
      const ValueId skip =
          readable[readable.size() - 1 - below(std::min<std::size_t>(readable.size(), 8))];
      if (skip != newest && below(2) == 0) inputs.push_back(skip);
      if (below(2) == 0) saved = inputs;
      readable.push_back(builder.op(seconds(), inputs, 1000 * (1 + below(20)), below(12) != 0));
      if (below(4) == 0) saved.push_back(builder.also_output(500 * (1 + below(10)), below(6) != 0));
    }
    if (below(4) == 0) builder.graph().ops.back().workspace_bytes = below(5000);
    if (below(2) == 0) saved.push_back(readable.back());
    saves.push_back(saved);
  }
  ValueId gradient = builder.op(seconds(), {readable.back()}, 1000, false);
  std::vector<ValueId> unused;
  std::ranges::reverse(saves);
  for (const std::vector<ValueId>& saved : saves) {
    if (below(20) == 0) unused.insert(unused.end(), saved.begin(), saved.end());
    gradient = builder.backward(2 * seconds(), saved, gradient, 1000 * (1 + below(10)));
  }
  Graph graph = builder.finish();
  for (const ValueId id : unused) graph.values[id].saved_until = graph.op_count() - 1;
  for (Op& op : graph.ops) op.background_bytes = 5000 + below(500);
  return graph;
}

/// Small enough for the integer program of optimum.py.
inline Problem small_problem(int seed) {
  std::mt19937 random(2000 + seed);
  Problem problem{random_graph(random, 9 + seed % 6)};
  // The integer program has no saves that backward never asks for.
  for (Value& value : problem.graph.values) {
    value.saved_until = std::min(value.saved_until, value.spans.back().last);
  }
  problem.limits.device_bytes = plain_peak_bytes(problem) * (55 + seed * 7 % 35) / 100;
  return problem;
}

}  // namespace ebbtide::planner

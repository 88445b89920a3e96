#pragma once

#include <string>

#include "bench/graphs.h"
#include "planner/files/text_file.h"
#include "planner/step.h"

namespace ebbtide::planner {

/// With empty notes.
inline Step step_of(Graph graph) {
  Step step{std::move(graph)};
  step.op_notes.resize(step.graph.ops.size());
  step.value_notes.resize(step.graph.values.size());
  return step;
}

/// A file as a release wrote it, from tests/formats.
inline std::string sample_text(const std::string& name) {
  return read_text_file(std::string(EBBTIDE_FORMATS_DIR "/") + name);
}

}  // namespace ebbtide::planner

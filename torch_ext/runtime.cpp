#include <ebbtide/runtime.h>
#include <torch/nn/module.h>

#include <exception>

#include "planner/files/graph_file.h"
#include "planner/files/text_file.h"
#include "torch_ext/runtime_core.h"

namespace ebbtide {

Runtime::Runtime(const Options& options)
    : core_(std::make_shared<torch_ext::RuntimeCore>(torch_ext::Settings(options))) {}

Stats Runtime::stats() const {
  return core_->stats();
}

void Runtime::save_graph(const std::filesystem::path& path, const torch::nn::Module* named) const {
  torch_ext::NamedWeights weights;
  if (named != nullptr) {
    for (const auto& all : {named->named_parameters(), named->named_buffers()}) {
      for (const auto& item : all) weights.emplace_back(item.key(), item.value());
    }
  }
  planner::write_text_file(path, planner::graph_text(core_->last_step(weights)));
}

void Runtime::close() const {
  core_->close();
}

Runtime::Step::Step(const Runtime& runtime, const torch::nn::Module* module)
    : exceptions_at_entry_(std::uncaught_exceptions()) {
  torch_ext::StepTensors tensors;
  if (module != nullptr) {
    if (!c10::GradMode::is_enabled()) return;
    tensors.weights = module->parameters();
    for (at::Tensor& buffer : module->buffers()) tensors.weights.push_back(std::move(buffer));
  }
  scope_ = std::make_unique<torch_ext::Scope>(runtime.core_, std::move(tensors), module == nullptr);
}

Runtime::Step::~Step() {
  if (scope_ && std::uncaught_exceptions() > exceptions_at_entry_) scope_->fail();
}

}  // namespace ebbtide

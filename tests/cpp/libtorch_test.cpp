// The C++ front end, in a process with no Python in it.
#include <c10/util/ThreadLocalDebugInfo.h>
#include <ebbtide/ebbtide.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/library.h>
#include <torch/nn/modules/container/functional.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/adam.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <sstream>
#include <type_traits>

#include "examples/randla_net.h"
#include "tests/cpp/large_model.h"
#include "tests/cpp/peak_meter.h"
#include "torch_ext/api/inspection.h"

namespace {

using testing::HasSubstr;
using torch::Tensor;
using Bits = std::vector<std::string>;

struct Outcome {
  Bits bits;
  std::int64_t peak_bytes = 0;
  std::vector<ebbtide::Stats> stats;
};

void append_bits(Bits& bits, const Tensor& tensor) {
  const Tensor dense = tensor.contiguous();
  bits.emplace_back(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
}

/// Three Adam steps. `loss` is given the holder, or the wrapped module if there are options.
template <typename Make, typename Loss>
Outcome train(const Make& make, const Loss& loss, const std::optional<ebbtide::Options>& options) {
  const auto meter = std::make_shared<PeakMeter>();
  const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, meter);
  at::manual_seed(0);
  auto model = make();
  auto net = ebbtide::wrap(model, options.value_or(ebbtide::Options{}));
  torch::optim::Adam optimizer(net->parameters());
  Outcome outcome;
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    (options ? loss(net) : loss(model)).backward();
    optimizer.step();
    outcome.stats.push_back(ebbtide::stats(net));
    for (const Tensor& weight : model->parameters()) append_bits(outcome.bits, weight.grad());
    for (const Tensor& buffer : model->buffers()) append_bits(outcome.bits, buffer);
    append_bits(outcome.bits, torch::rand(4));
  }
  outcome.peak_bytes = meter->peak_bytes;
  return outcome;
}

template <typename Make, typename Loss>
void expect_exact(const Make& make, const Loss& loss, double share) {
  const Outcome plain = train(make, loss, std::nullopt);
  const auto budget_bytes =
      static_cast<std::int64_t>(share * static_cast<double>(plain.peak_bytes));
  for (const bool recompute : {true, false}) {
    SCOPED_TRACE(recompute ? "recompute" : "offload");
    const Outcome wrapped = train(make, loss,
                                  {{.budget = budget_bytes,
                                    .host_budget = recompute ? "0" : "1GiB",
                                    .recompute = recompute}});
    EXPECT_TRUE(wrapped.bits == plain.bits);
    EXPECT_LE(wrapped.peak_bytes, budget_bytes);
    for (const ebbtide::Stats& stats : wrapped.stats) {
      EXPECT_GT(recompute ? stats.recomputed_ops : stats.offloaded_bytes, 0);
    }
    EXPECT_GT(wrapped.stats.back().predicted_peak_bytes, 0);
  }
}

torch::nn::Sequential tower(Tensor (*function)(const Tensor&)) {
  torch::nn::Sequential layers;
  for (int depth = 0; depth < 10; ++depth) {
    layers->push_back(torch::nn::Linear(32, 32));
    layers->push_back(torch::nn::Functional(
        [function](const Tensor& x) { return function(x.sin()).sin().sin(); }));
  }
  return layers;
}

Tensor identity(const Tensor& x) {
  return x;
}

const auto kTowerLoss = [](auto& net) { return net->forward(torch::randn({1024, 32})).sum(); };

struct RawTriple : torch::autograd::Function<RawTriple> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    Tensor result = torch::empty_like(x);
    std::transform(x.data_ptr<float>(), x.data_ptr<float>() + x.numel(), result.data_ptr<float>(),
                   [](float number) { return 3 * number; });
    return result;
  }

  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& gradients) {
    return {gradients[0] * context->get_saved_variables()[0]};
  }
};

/// Gives another result each time, and writes its input without saying so.
Tensor unruly(const Tensor& x) {
  x.data_ptr<float>()[0] = 7;
  return torch::rand_like(x);
}

TORCH_LIBRARY(ebbtide_tests, library) {
  library.def("unruly(Tensor x) -> Tensor", torch::dispatch(c10::DispatchKey::CPU, &unruly));
}

TEST(LibTorch, SavesARealStepAsAGraphAndFollowsThePlanMadeFromIt) {
  const std::filesystem::path path = testing::TempDir() + "ebbtide-" + std::to_string(getpid());
  const auto train_twice = [](const ebbtide::Options& options) {
    auto net = ebbtide::wrap(tower(identity), options);
    EXPECT_THROW(ebbtide::save_graph(net, "unwritten"), c10::Error);
    for (int step = 0; step < 2; ++step) {
      net->zero_grad();
      kTowerLoss(net).backward();
    }
    return net;
  };
  ebbtide::save_graph(train_twice({.budget = "2MiB"}), path);
  const std::string plan_path = path.string() + ".plan";
  const std::string command =
      EBBTIDE_PROGRAM " plan " + path.string() + " --save-plan " + plan_path;
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  const ebbtide::Stats stats = ebbtide::stats(train_twice({.budget = "2MiB", .plan = plan_path}));
  EXPECT_EQ(stats.plans_made, 0);
  EXPECT_GT(stats.recomputed_ops, 0);
  std::filesystem::remove(path);
  std::filesystem::remove(plan_path);
}

TEST(LibTorch, TrainsRandlaNetBitEqualInsideTheBudget) {
  const auto loss = [](auto& net) {
    const randla::Batch batch = randla::random_batch(2, 2048, torch::kCPU);
    return randla::loss(net->forward(batch), batch);
  };
  expect_exact([] { return randla::Net(); }, loss, 0.5);
}

TEST(LibTorch, ALossOverAVocabularyTakesOneTensorOfLogits) {
  constexpr std::int64_t kRows = 1024;
  constexpr std::int64_t kVocabulary = 2003;
  constexpr std::int64_t kBudgetBytes = kRows * kVocabulary * 4 * 13 / 10;
  const auto make = [&] { return torch::nn::Linear(8, kVocabulary); };
  const auto loss = [](auto& net) {
    const Tensor labels = torch::randint(kVocabulary, {kRows}, torch::kLong);
    const Tensor logits = net->forward(torch::randn({kRows, 8}));
    return torch::cross_entropy_loss(logits / 0.7, labels, {}, at::Reduction::Mean, -100, 0.1);
  };
  const Outcome plain = train(make, loss, std::nullopt);
  const Outcome wrapped = train(make, loss, {{.budget = kBudgetBytes}});
  EXPECT_TRUE(wrapped.bits == plain.bits);
  EXPECT_GT(plain.peak_bytes, 2 * kBudgetBytes);
  EXPECT_LE(wrapped.peak_bytes, kBudgetBytes);
  for (const ebbtide::Stats& stats : wrapped.stats) EXPECT_GT(stats.split_ops, 0);
  EXPECT_THROW(train(make, loss, {{.budget = kBudgetBytes, .split_ops = false}}),
               ebbtide::BudgetError);
}

TEST(LibTorch, TensorsThatTheProgramHoldsLeaveAndComeBack) {
  const auto make = [] { return torch::nn::Linear(32, 32); };
  const auto loss = [](auto& net) {
    std::vector<Tensor> skips{net->forward(torch::randn({1024, 32}))};
    for (int depth = 0; depth < 20; ++depth) skips.push_back(skips.back().sin());
    Tensor x = skips.back();
    for (const Tensor& skip : skips) x = x.cos() + skip;
    return x.sum();
  };
  constexpr std::int64_t kBudgetBytes = std::int64_t{12} * 1024 * 32 * 4;
  const Outcome plain = train(make, loss, std::nullopt);
  const Outcome wrapped = train(make, loss, {{.budget = kBudgetBytes, .host_budget = "1GiB"}});
  EXPECT_TRUE(wrapped.bits == plain.bits);
  EXPECT_LE(wrapped.peak_bytes, kBudgetBytes);
  for (const ebbtide::Stats& stats : wrapped.stats) EXPECT_GT(stats.moved_held_bytes, 0);
}

TEST(LibTorch, AdamTrainsUnderABudgetBelowTheWeightsAndTheirGradients) {
  const auto meter = std::make_shared<PeakMeter>();
  const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, meter);
  const large_model::Run plain = large_model::train_and_resume("cpu", std::nullopt);
  for (const std::int64_t tenths : {29, 17, 6}) {
    SCOPED_TRACE(tenths);
    const std::int64_t budget_bytes = large_model::kWeightBytes * tenths / 10;
    const std::int64_t standing_bytes = meter->used_bytes;
    const large_model::Run wrapped = large_model::train_and_resume(
        "cpu", {{.budget = budget_bytes, .host_budget = "1GiB"}}, [&](int step) {
          // On the CPU the whole model is there as it is made, and all the state as it is loaded.
          if (step > 1) {
            EXPECT_LE(meter->peak_bytes - standing_bytes, budget_bytes);
          }
          meter->peak_bytes = 0;
        });
    EXPECT_TRUE(wrapped.weights.equal(plain.weights));
    EXPECT_GT(wrapped.stats.moved_state_bytes, 0);
  }
}

TEST(LibTorch, RandlaNetHasThePublishedParameterCount) {
  std::int64_t count = 0;
  for (const Tensor& weight : randla::Net()->parameters()) count += weight.numel();
  EXPECT_EQ(count, 1'242'307);
}

TEST(LibTorch, CustomFunctionsThatUsePointersStayExact) {
  expect_exact([] { return tower([](const Tensor& x) { return RawTriple::apply(x); }); },
               kTowerLoss, 0.6);
}

TEST(LibTorch, CustomOpsAreNeverReplayed) {
  const auto function = [](const Tensor& x) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("ebbtide_tests::unruly", "")
                               .typed<Tensor(const Tensor&)>();
    const Tensor scale = x.detach().cos();
    const Tensor noise = op.call(scale);
    return x * (scale + noise);
  };
  expect_exact([&] { return tower(function); }, kTowerLoss, 0.7);
}

TEST(LibTorch, OneRuntimeCoversSeveralModels) {
  const auto gradient_bits = [](const std::optional<ebbtide::Runtime>& runtime) {
    at::manual_seed(0);
    auto first = tower(identity);
    auto second = tower(identity);
    const auto step = [&] {
      second->forward(first->forward(torch::randn({1024, 32}))).sum().backward();
    };
    if (runtime) {
      const auto scope = runtime->step();
      step();
    } else {
      step();
    }
    Bits bits;
    for (const Tensor& weight : first->parameters()) append_bits(bits, weight.grad());
    return bits;
  };
  const ebbtide::Runtime runtime({.budget = "3MiB"});
  EXPECT_TRUE(gradient_bits(runtime) == gradient_bits(std::nullopt));
  EXPECT_GT(runtime.stats().recomputed_ops, 0);
}

TEST(LibTorch, AnImpossibleBudgetThrowsAndTheModelStaysUsable) {
  auto net = ebbtide::wrap(tower(identity), {.budget = 300'000});
  try {
    kTowerLoss(net);
    FAIL() << "it fitted";
  } catch (const ebbtide::BudgetError& error) {
    EXPECT_GT(error.minimum_bytes, 300'000);
    EXPECT_THAT(error.what(), HasSubstr("aten::addmm on [32], [1024, 32]"));
  }
  net(torch::randn({8, 32})).sum().backward();
  EXPECT_TRUE(ebbtide::unwrap(net)->parameters().front().grad().defined());
}

TEST(LibTorch, TrainsALoadedTorchScriptModule) {
  torch::jit::Module written("Tower");
  written.register_parameter("weight", (torch::randn({32, 32}) / 6).requires_grad_(), false);
  written.define(R"(
    def forward(self, x):
        for _ in range(12):
            x = torch.dropout((x @ self.weight).sin(), 0.1, True).sin()
        return x.sum()
  )");
  std::stringstream file;
  written.save(file);
  const auto run = [&](const std::optional<ebbtide::Options>& options) {
    const auto meter = std::make_shared<PeakMeter>();
    const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, meter);
    at::manual_seed(0);
    torch::jit::Module module = torch::jit::load(file.seekg(0));
    auto net = ebbtide::wrap(module, options.value_or(ebbtide::Options{}));
    Outcome outcome;
    for (int step = 0; step < 4; ++step) {
      const std::vector<c10::IValue> inputs{torch::randn({1024, 32})};
      (options ? net->forward(inputs) : module.forward(inputs)).toTensor().backward();
      append_bits(outcome.bits, module.attr("weight").toTensor().grad());
      outcome.stats.push_back(ebbtide::stats(net));
    }
    outcome.peak_bytes = meter->peak_bytes;
    return outcome;
  };
  EXPECT_THAT([&] { run({{.budget = "3MiB"}}); },
              testing::ThrowsMessage<std::exception>(HasSubstr("setGraphExecutorOptimize(false)")));
  const torch::jit::GraphOptimizerEnabledGuard op_by_op(false);
  const Outcome plain = run(std::nullopt);
  const Outcome wrapped = run({{.budget = plain.peak_bytes / 2}});
  EXPECT_TRUE(wrapped.bits == plain.bits);
  EXPECT_LE(wrapped.peak_bytes, plain.peak_bytes / 2);
  for (const ebbtide::Stats& stats : wrapped.stats) EXPECT_GT(stats.recomputed_ops, 0);
}

/// Stands for a kernel on a branch that training takes only later.
Tensor overwritten_when(const bool& is_writing, const Tensor& x) {
  if (is_writing) std::memset(x.data_ptr(), 0, x.nbytes() / 2);
  return x;
}

TEST(LibTorch, AWriteByPointerInAPlannedStepIsAnErrorUnlessVerificationIsOff) {
  static bool is_writing = false;
  for (const std::string verify : {"sample", "all", "off"}) {
    SCOPED_TRACE(verify);
    const auto layers = tower([](const Tensor& x) { return overwritten_when(is_writing, x); });
    auto net = ebbtide::wrap(layers, {.budget = "2.5MiB", .verify = verify});
    const auto gradient = [&](auto& module) {
      at::manual_seed(0);
      const Tensor loss = kTowerLoss(module);
      // Timings decide the plan, which might keep all that is written.
      if (is_writing && std::is_same_v<decltype(module), decltype(net)&>)
        ebbtide::torch_ext::evict_all();
      return torch::autograd::grad({loss}, {layers->parameters().front()}).front();
    };
    is_writing = false;
    for (int step = 0; step < 3; ++step) gradient(net);
    is_writing = true;
    auto plain = layers;
    if (verify != "off") {
      EXPECT_THAT([&] { gradient(net); }, testing::ThrowsMessage<std::exception>(
                                              HasSubstr("gave other bits when it was recomputed")));
    }
    const Tensor next = gradient(net);
    EXPECT_EQ(next.equal(gradient(plain)), verify != "off");
  }
}

/// Exit handlers run after the thread's own objects are gone.
[[noreturn]] void exit_with_a_graph_and_train_afterwards() {
  static auto net = ebbtide::wrap(tower(identity), {.budget = "2MiB", .host_budget = "1GiB"});
  static const Tensor loss = kTowerLoss(net);
  std::atexit([] {
    loss.backward();
    kTowerLoss(net).backward();
    const ebbtide::Stats stats = ebbtide::stats(net);
    if (stats.recomputed_ops + stats.offloaded_bytes > 0) std::cerr << "evicted";
    static const Tensor never_used = kTowerLoss(net);
  });
  std::exit(0);
}

TEST(LibTorchDeathTest, ExitsWithGraphsAliveAndTrainsInAnExitHandler) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_a_graph_and_train_afterwards(), testing::ExitedWithCode(0), "evicted");
}

TEST(LibTorch, AKeepMarkStopsEviction) {
  auto net = ebbtide::wrap(tower(identity), {.budget = "2MiB", .host_budget = "1GiB"});
  EXPECT_NO_THROW(kTowerLoss(net).backward());
  const ebbtide::MarkScope keep(ebbtide::Mark::kKeep);
  EXPECT_THROW(kTowerLoss(net), ebbtide::BudgetError);
}

TEST(LibTorch, TakesPointersAndTemporariesAndRefusesBadOptionsByName) {
  EXPECT_EQ(ebbtide::wrap(std::make_shared<torch::nn::LinearImpl>(2, 3))(torch::ones(2)).numel(),
            3);
  EXPECT_EQ(ebbtide::wrap(torch::nn::LinearImpl(2, 3))->forward(torch::ones(2)).numel(), 3);
  EXPECT_THAT([] { ebbtide::wrap(torch::nn::Linear(2, 3), {.host_budget = "7G"}); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("host_budget")));
}

}  // namespace

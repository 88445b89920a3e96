// Trains RandLA-Net under a memory budget, with LibTorch alone. Usage: train_randla [budget]
// The plain run peaks at about 240 MiB.
#include <ebbtide/ebbtide.h>
#include <torch/cuda.h>
#include <torch/optim/adam.h>

#include <iostream>

#include "randla_net.h"

namespace {

void train(const char* budget) {
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  randla::Net model;
  model->to(device);

  auto net = ebbtide::wrap(model, {.budget = budget});

  torch::optim::Adam optimizer(net->parameters());
  for (int step = 1; step <= 3; ++step) {
    const randla::Batch batch = randla::random_batch(2, 4096, device);
    optimizer.zero_grad();
    const torch::Tensor loss = randla::loss(net->forward(batch), batch);
    loss.backward();
    optimizer.step();

    const ebbtide::Stats stats = ebbtide::stats(net);
    std::cout << "step " << step << ": loss " << loss.item<float>() << ", peak "
              << ebbtide::format_bytes(stats.peak_bytes) << ", " << stats.recomputed_ops
              << " ops recomputed, " << ebbtide::format_bytes(stats.offloaded_bytes)
              << " offloaded\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? argv[1] : "110MiB");
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

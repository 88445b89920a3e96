#include "torch_ext/replay/random_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <pthread.h>

#include <utility>

#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {
namespace {

at::Generator snapshot_of(at::Generator& generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.clone();
}

void copy_state(at::Generator& from, at::Generator& to) {
  const std::lock_guard lock(to.mutex());
  if (!to.device().is_cpu()) {
    // Setting a seed, even the same one, makes cuDNN's RNNs draw a new dropout state.
    if (to.current_seed() != from.current_seed()) to.set_current_seed(from.current_seed());
    to.set_offset(from.get_offset());
    return;
  }
  // get_state would allocate a tensor, and that is memory on the managed device.
  auto* source = from.get<at::CPUGeneratorImpl>();
  auto* target = to.get<at::CPUGeneratorImpl>();
  target->set_engine(source->engine());
  target->set_next_float_normal_sample(source->next_float_normal_sample());
  target->set_next_double_normal_sample(source->next_double_normal_sample());
}

}  // namespace

RandomState::RandomState(const at::Generator& generator, c10::Device device)
    : generator_(generator.defined() ? generator : at::globalContext().defaultGenerator(device)),
      snapshot_(snapshot_of(generator_)) {}

void RandomState::rewind() {
  copy_state(snapshot_, generator_);
}

RandomState::Loan::Loan(RandomState& state) : turn_(take_turn()), state_(state) {
  at::Generator& generator = state.generator_;
  if (generator.device().is_cpu() || generator.current_seed() == state.snapshot_.current_seed()) {
    present_ = snapshot_of(generator);
    state_.rewind();
    return;
  }
  // Swaps whole states, which is the one way to change the seed with no other effect.
  const std::lock_guard lock(generator.mutex());
  present_ = generator.graphsafe_get_state();
  generator.graphsafe_set_state(state.fork());
  is_swapped_ = true;
}

RandomState::Loan::~Loan() {
  if (is_swapped_) {
    const std::lock_guard lock(state_.generator_.mutex());
    state_.generator_.graphsafe_set_state(present_);
  } else {
    copy_state(present_, state_.generator_);
  }
}

std::unique_lock<std::recursive_mutex> RandomState::take_turn() {
  // A forked child gets a new one, since the thread that held the old one is not there.
  static std::recursive_mutex* mutex = [] {
    pthread_atfork(nullptr, nullptr, [] { mutex = new std::recursive_mutex; });
    return new std::recursive_mutex;
  }();
  lock_without_deadlock(*mutex);
  return {*mutex, std::adopt_lock};
}

}  // namespace ebbtide::torch_ext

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

/// Setting the seed or the offset of CUDA's default generator makes the next cuDNN RNN draw a new
/// dropout state. Setting them through another generator that shares its state does not.
at::Generator alias_of(const at::Generator& generator) {
  try {
    return generator.graphsafe_get_state();
  } catch (const c10::NotImplementedError&) {
    return generator;
  }
}

void copy_state(at::Generator& from, at::Generator& to) {
  const std::lock_guard lock(to.mutex());
  if (!to.device().is_cpu()) {
    at::Generator alias = alias_of(to);
    if (alias.current_seed() != from.current_seed()) alias.set_current_seed(from.current_seed());
    alias.set_offset(from.get_offset());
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

RandomState::Loan::Loan(RandomState& state)
    : turn_(take_turn()), state_(state), present_(snapshot_of(state.generator_)) {
  state_.rewind();
}

RandomState::Loan::~Loan() {
  copy_state(present_, state_.generator_);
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

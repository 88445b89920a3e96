#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>

#include <memory>

#include "runtime/support/hash.h"
#include "tests/virtual/torch_device.h"

namespace ebbtide::virtual_device {
namespace {

/// Like CUDA's: a seed, and an offset that each random op moves on as it is launched.
class Generator final : public c10::GeneratorImpl {
 public:
  struct State {
    std::uint64_t seed = c10::default_rng_seed_val;
    std::uint64_t offset = 0;
  };

  Generator(c10::DeviceIndex device, std::shared_ptr<State> state, bool is_default = false)
      : GeneratorImpl({kType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(std::move(state)),
        is_default_(is_default) {}

  std::uint64_t advance() { return state_->offset += 4; }

  void set_current_seed(std::uint64_t seed) override {
    *state_ = {seed, 0};
    note_reseed();
  }
  [[nodiscard]] std::uint64_t current_seed() const override { return state_->seed; }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_->seed;
  }
  void set_offset(std::uint64_t offset) override {
    state_->offset = offset;
    note_reseed();
  }
  [[nodiscard]] std::uint64_t get_offset() const override { return state_->offset; }

  void set_state(const c10::TensorImpl& bytes) override {
    const State state = *static_cast<const State*>(bytes.data());
    set_current_seed(state.seed);
    set_offset(state.offset);
  }
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor bytes = at::empty({sizeof(State)}, at::kByte);
    *static_cast<State*>(bytes.data_ptr()) = *state_;
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state_ = static_cast<Generator&>(*other).state_;
  }
  [[nodiscard]] c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), state_);
  }

 private:
  /// On CUDA, cuDNN's RNNs then draw a new dropout state, which changes their results. The mark is
  /// on the default generator itself, and not on the state that it may share with others.
  void note_reseed() const {
    const auto lock = lock_machine();
    if (is_default_) ++Machine::get().counts["reseeds"];
  }

  [[nodiscard]] Generator* clone_impl() const override {
    return new Generator(device().index(), std::make_shared<State>(*state_));
  }

  std::shared_ptr<State> state_;
  bool is_default_;
};

at::Generator make_generator(int device, bool is_default) {
  return at::make_generator<Generator>(device < 0 ? current_device() : device,
                                       std::make_shared<Generator::State>(), is_default);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device < 0 ? current_device() : device);
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return make_generator(device, false);
  }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetAllocator(c10::kCPU);
  }
};

}  // namespace

const at::Generator& default_generator(int device) {
  static auto* const all = new std::array{make_generator(0, true), make_generator(1, true)};
  return all->at(device);
}

std::uint64_t draw_seed(const at::Generator& generator) {
  return runtime::mix(runtime::mix(1, generator.current_seed()),
                      generator.get<Generator>()->advance());
}

void register_generators() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace ebbtide::virtual_device

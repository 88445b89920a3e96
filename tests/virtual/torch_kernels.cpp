// Every op runs its CPU kernel, on CPU tensors that look at the device's memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Dispatch.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <unordered_map>

#include "runtime/support/hash.h"
#include "runtime/support/scope_exit.h"
#include "tests/virtual/torch_device.h"

namespace ebbtide::virtual_device {
namespace {

constexpr double kLaunchSeconds = 2e-6;
constexpr double kBytesPerSecond = 100e9;
constexpr double kHeavySlowdown = 10;

template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t at = 0; at < list.size(); ++at) list.set(at, map_tensors(list.get(at), change));
  return list;
}

at::Tensor look_alike(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

Memory memory_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  std::int64_t elements = 1;
  for (int d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
  return {static_cast<const std::byte*>(tensor.const_data_ptr()),
          static_cast<std::size_t>(elements * tensor.element_size())};
}

/// As on a card, making a view does not ask for the pointer, which an absent storage would refuse.
bool only_makes_view(const c10::OperatorHandle& op) {
  const auto& results = op.schema().returns();
  return results.size() == 1 && results[0].alias_info() != nullptr &&
         !results[0].alias_info()->isWrite();
}

void* unchecked_pointer_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
}

/// Flips some of the lowest bits of each finite element of a floating-point CPU tensor.
void perturb(const at::Tensor& tensor, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const std::uint16_t low_bits = tensor.element_size() > 2 ? 0xfff : 0x7;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "perturb", [&] {
    for (std::int64_t index = 0; index < tensor.numel(); ++index) {
      auto* element = tensor.mutable_data_ptr<scalar_t>();
      for (std::int64_t d = 0, rest = index; d < tensor.dim(); rest /= tensor.size(d++)) {
        element += rest % tensor.size(d) * tensor.stride(d);
      }
      if (!std::isfinite(static_cast<double>(*element))) continue;
      std::uint16_t bits = 0;
      std::memcpy(&bits, element, sizeof(bits));
      bits ^= random() & low_bits;
      std::memcpy(static_cast<void*>(element), &bits, sizeof(bits));
    }
  });
}

/// One op on its way to the CPU and back.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        name_(op.operator_name().name),
        stack_(stack),
        arguments_(torch::jit::pop(stack, op.schema().arguments().size())) {}

  void run() {
    for (std::size_t at = 0; at < arguments_.size(); ++at) stack_.push_back(to_cpu(at));
    TORCH_CHECK(device_.has_value(), name_, " names no virtual device");
    const bool may_mix = name_ == "aten::copy_" || name_.find("index") != std::string::npos;
    TORCH_CHECK(may_mix || !reads_host_, "Expected all tensors to be on the same device: ", name_);
    const c10::DeviceGuard on_device(*device_);
    const auto lock = lock_machine();
    Stream& stream = current_stream(current_device());
    Machine::get().catch_up(stream);
    if (name_ == Machine::get().behaviour.op_without_memory) {
      ++Machine::get().counts["ops without memory"];
      C10_THROW_ERROR(OutOfMemoryError, "The virtual device is out of memory.");
    }
    const LibraryCall library = call_library(name_, shape_key_);
    call_kernel();
    if (library.variant != 0) perturb_result(library.variant);
    if (name_ == "aten::sum" && arguments_[0].toTensor().dim() == 2 &&
        arguments_[0].toTensor().size(1) >= Machine::get().behaviour.uneven_sum_width) {
      perturb_result(shape_key_);
    }
    if (name_ == Machine::get().behaviour.unrepeatable_op) {
      static std::uint64_t runs = 0;
      perturb_result(++runs);
    }
    for (auto& [tensor, alias] : written_) {
      const c10::Storage storage = to_device(alias.storage());
      if (!storage.is_alias_of(tensor.storage())) {
        tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides() ||
          tensor.storage_offset() != alias.storage_offset()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                            alias.storage_offset());
      }
      work_.writes.push_back(memory_of(tensor));
    }
    const auto first_result = stack_.end() - std::ssize(op_.schema().returns());
    std::transform(first_result, stack_.end(), first_result, [&](const c10::IValue& result) {
      return map_tensors(result, [&](const at::Tensor& tensor) { return from_cpu(tensor); });
    });
    submit(stream);
  }

 private:
  void note_device(c10::Device device) {
    TORCH_CHECK(!device_ || device_ == device || name_ == "aten::copy_",
                "Expected all tensors to be on the same device: ", name_);
    device_ = device;
  }

  c10::IValue to_cpu(std::size_t position) {
    const c10::IValue& value = arguments_[position];
    const c10::Argument& argument = op_.schema().arguments()[position];
    if (value.isDevice() && value.toDevice().type() == kType) {
      device_ = value.toDevice();
      return c10::Device(c10::kCPU);
    }
    if (value.isStorage()) return to_cpu(value.toStorage());
    if (value.isGenerator()) {
      generator_ = value.toGenerator();
      return {};
    }
    const bool is_written = (argument.alias_info() != nullptr && argument.alias_info()->isWrite());
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu()) {
        reads_host_ = reads_host_ || tensor.dim() > 0 || name_ == "aten::copy_";
        return tensor;
      }
      note_device(tensor.device());
      for (const std::int64_t size : tensor.sizes()) shape_key_ = runtime::mix(shape_key_, size);
      at::Tensor alias = look_alike(tensor, to_cpu(tensor.storage()), c10::DispatchKey::CPU);
      originals_[alias.unsafeGetTensorImpl()] = {tensor, alias};
      if (is_written) written_.emplace_back(tensor, alias);
      if (!is_written && !only_makes_view(op_)) work_.reads.push_back(memory_of(tensor));
      return alias;
    });
  }

  c10::Storage to_cpu(const c10::Storage& storage) {
    for (const auto& [cpu, device] : storages_) {
      if (device.is_alias_of(storage)) return cpu;
    }
    void* const data =
        only_makes_view(op_) ? unchecked_pointer_of(storage) : storage.mutable_data();
    const c10::Storage cpu(c10::Storage::use_byte_size_t(), storage.nbytes(), {data, c10::kCPU},
                           c10::GetAllocator(c10::kCPU), true);
    storages_.emplace_back(cpu, storage);
    return cpu;
  }

  /// Takes over whatever the kernel has allocated for the storage.
  c10::Storage to_device(const c10::Storage& cpu) {
    auto known = std::ranges::find_if(storages_, [&](auto& s) { return s.first.is_alias_of(cpu); });
    if (known == storages_.end()) {
      c10::Allocator* allocator = c10::GetAllocator(kType);
      const c10::Storage empty(c10::Storage::use_byte_size_t(), 0, allocator, true);
      known = storages_.emplace(known, cpu, empty);
    }
    const c10::Storage& storage = known->second;
    if (unchecked_pointer_of(storage) == cpu.data()) return storage;
    TORCH_CHECK(is_device_memory(cpu.data_ptr()), name_,
                " made a result outside torch's allocator");
    c10::DataPtr data = cpu.set_data_ptr({cpu.mutable_data(), c10::kCPU});
    data.unsafe_set_device(storage.device());
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(cpu.nbytes());
    work_.writes.emplace_back(static_cast<const std::byte*>(storage.data()), storage.nbytes());
    return storage;
  }

  at::Tensor from_cpu(const at::Tensor& tensor) {
    const auto original = originals_.find(tensor.unsafeGetTensorImpl());
    if (original != originals_.end()) return original->second.first;
    if (name_ == "aten::copy_") return tensor;
    const auto is_viewed_and_normal = [&](const auto& entry) {
      return entry.second.second.is_alias_of(tensor) && !entry.second.first.is_inference();
    };
    std::optional<c10::InferenceMode> as_its_base;
    if (std::ranges::any_of(originals_, is_viewed_and_normal)) as_its_base.emplace(false);
    return look_alike(tensor, to_device(tensor.storage()), c10::DispatchKey::PrivateUse1);
  }

  void call_kernel() {
    const c10::impl::ForceDispatchKeyGuard bare(
        c10::default_included_set,
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    std::optional<at::mt19937> cpu_engine;
    auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    if (op_.hasTag(at::Tag::nondeterministic_seeded)) {
      cpu_engine = cpu->engine();
      cpu->set_current_seed(draw_seed(generator_.value_or(default_generator(current_device()))));
    }
    is_in_kernel() = true;
    const runtime::ScopeExit done([&] {
      is_in_kernel() = false;
      if (cpu_engine) cpu->set_engine(*cpu_engine);
    });
    op_.callBoxed(stack_);
  }

  void perturb_result(std::uint64_t seed) {
    for (const c10::IValue& result : torch::jit::last(stack_, op_.schema().returns().size())) {
      if (result.isTensor() && result.toTensor().defined() &&
          result.toTensor().is_floating_point()) {
        return perturb(result.toTensor(), seed);
      }
    }
  }

  void submit(Stream& stream) {
    Machine& machine = Machine::get();
    const bool waits = reads_host_ || op_.hasTag(at::Tag::data_dependent_output) ||
                       (op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index");
    const bool is_view = work_.writes.empty() && !waits;
    if (is_view || name_.starts_with("aten::empty") || name_ == "aten::set_") return;
    double bytes = 0;
    for (const auto* all : {&work_.reads, &work_.writes}) {
      for (const Memory memory : *all) bytes += static_cast<double>(memory.size());
    }
    const bool is_heavy = name_.ends_with("mm") || name_.starts_with("aten::conv");
    const auto given = machine.behaviour.seconds_by_op.find(name_);
    work_.label = name_;
    work_.seconds =
        given != machine.behaviour.seconds_by_op.end()
            ? given->second
            : kLaunchSeconds + bytes / kBytesPerSecond * (is_heavy ? kHeavySlowdown : 1);
    ++machine.counts["ops"];
    ++machine.counts["op " + name_];
    // Only some processors act on this flag, so tests count it instead of comparing bits.
    if (at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) ==
        at::Float32Precision::BF16) {
      ++machine.counts["bfloat16 op " + name_];
    }
    machine.submit(stream, std::move(work_));
    if (waits) machine.synchronize(stream);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  /// They outlive the machine's lock: releasing a tensor may need Python's.
  std::vector<c10::IValue> arguments_;
  std::optional<c10::Device> device_;
  std::optional<at::Generator> generator_;
  bool reads_host_ = false;
  std::uint64_t shape_key_ = 0;
  /// The storage on the CPU, and on the device.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  /// The tensor on the device, and on the CPU.
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> originals_;
  Work work_;
};

void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Launch(op, *stack).run();
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  const auto lock = lock_machine();
  block_cache(tensor.device().index())
      .record_stream(tensor.storage().mutable_data(), stream_of(stream));
}

}  // namespace

/// Autocast casts the operands of linear layers, and nothing else.
static void register_autocast() {
  constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;
  // Never destroyed, as torch's own are not.
  static auto& all = *new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  all.fallback(torch::CppFunction::makeFallthrough());
  // Torch's macro knows the library by this name.
  static auto& m = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
}

void register_kernels() {
  using c10::DispatchKey;
  register_autocast();
  // Never destroyed, as torch's own are not.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1,
                                     __FILE__, __LINE__);
  library->impl("record_stream", &record_stream);
  // As for CUDA, so that moving a module keeps its parameters, and their ties.
  library->impl("_has_compatible_shallow_copy_type",
                [](const at::Tensor& self, const at::Tensor& from) {
                  return self.layout() == from.layout() && !self.is_meta() && !from.is_meta();
                });
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    // These choose a back end by device, and have none for this one.
    const bool is_chooser = name.overload_name.empty() &&
                            (name.name == "aten::convolution" || name.name == "aten::copy_" ||
                             name.name == "aten::convolution_backward");
    if (is_chooser || (op->hasKernelForDispatchKey(DispatchKey::CPU) &&
                       !op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&launch>());
    }
  }
}

}  // namespace ebbtide::virtual_device
